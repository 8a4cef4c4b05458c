"""Samples and noise that ranks share, beyond one small loader."""

import pytest
from scripts import OWN_SEED, no_loader, script
from verdicts import assert_found, assert_not_checked, assert_sound

LARGE = "X = torch.randn(50_000, 10)\nY = X[:, :4].argmax(1)\n"
OWN_LOADER = {"loader": "loader = DataLoader(dataset, 8, shuffle=True)  # here", "epoch": ""}
SLOW = """
class Slow(Dataset):
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        time.sleep(0.002)
        return X[index], Y[index]
"""
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        return zip(X[part], Y[part])
"""
HOLDERS = {
    "tensors": "dataset = TensorDataset(X[part], Y[part])",
    "a list": "dataset = list(zip(X[part], Y[part]))",
    "a part of a slow dataset": SLOW + "dataset = Subset(Slow(), range(len(X))[part])",
}


def stretch(holder, extra, size=50_000, **parts):
    """Each rank holds a stretch of the data, which reaches `extra` samples into the next one's."""
    bounds = f"max(0, rank * len(X) // world - {extra}), (rank + 1) * len(X) // world + {extra}"
    data = f"{LARGE.replace('50_000', str(size))}part = slice({bounds})\n{holder}"
    return script(data=data, **{**OWN_LOADER, **parts})


@pytest.mark.parametrize("name", HOLDERS)
def test_large_datasets_that_overlap_in_part_are_found(check, name):
    finding = assert_found(check(stretch(HOLDERS[name], 100, size=12_000)), "data-duplicated")
    assert "200 are repeats" in finding.message


@pytest.mark.parametrize("name", HOLDERS)
def test_large_datasets_that_do_not_overlap_are_in_order(check, name):
    assert_sound(check(stretch(HOLDERS[name], 0, size=12_000)), "sharding")


def test_streams_that_overlap_far_from_their_start_are_found(check):
    text = stretch(STREAM + "dataset = Stream()", 100, size=6000, loader="loader = DataLoader(dataset, 8)  # here")
    assert_found(check(text), "data-duplicated")


def test_a_few_twins_in_the_data_hide_no_overlap(check):
    holder = "X[1::500], Y[1::500] = X[::500], Y[::500]\n" + HOLDERS["tensors"]
    assert_found(check(stretch(holder, 400)), "data-duplicated")
    assert_sound(check(stretch(holder, 0)), "sharding")


def test_datasets_too_slow_to_read_are_not_taken_to_be_disjoint(check):
    report = check(stretch("X, Y = X[part], Y[part]" + SLOW + "dataset = Slow()", 0))
    assert_not_checked(report, "whether the ranks' own datasets overlap")


def test_a_split_of_a_million_samples_that_differs_between_ranks_is_found(check):
    data = LARGE.replace("50_000", "1_000_000") + f"{OWN_SEED}\n"
    data += "dataset, _ = random_split(TensorDataset(X, Y), [0.9, 0.1])  # here"
    assert assert_found(check(script(data=data)), "data-duplicated").variant == "order"


def test_a_loader_that_takes_over_later_is_audited(check):
    epoch = """
        sampler.set_epoch(epoch)
        if epoch:
            loader = DataLoader(TensorDataset(-X, Y), 8, shuffle=True)  # here
    """
    assert_found(check(script(epoch=epoch)), "data-duplicated")


def by_hand(start):
    batches = "for step in range(6):"
    loss = f"first = {start}  # here\nloss = F.cross_entropy(model(X[first : first + 8]), Y[first : first + 8])"
    return script(data=LARGE, loader="", epoch="", batches=batches, loss="step += 6 * epoch\n" + loss)


@pytest.mark.parametrize("start", ["step * 8 * world + rank * 7", "(step + rank) * 8"], ids=["by one", "a step later"])
def test_batches_cut_by_hand_that_overlap_are_found(check, start):
    assert_found(check(by_hand(start)), "data-duplicated")


def test_overlapping_parts_of_one_loaded_batch_are_found(check):
    loader = "loader = DataLoader(dataset, 16, shuffle=True)"
    loss = (
        "x, y = x[rank : rank + 16 // world], y[rank : rank + 16 // world]  # here\nloss = F.cross_entropy(model(x), y)"
    )
    assert_found(check(script(loader=loader, epoch="", loss=loss)), "data-duplicated")


@pytest.mark.parametrize(
    "text",
    [by_hand("(step * world + rank) * 8"), script(before=OWN_SEED, **no_loader("torch.randint(24, (16,))"))],
    ids=["side by side", "drawn from very few"],
)
def test_batches_cut_by_hand_that_share_nothing_or_only_by_chance_are_sound(check, text):
    assert_sound(check(text))


def noisy(sample="X[index]", collate="None", workers=0, seed=0):
    data = f"""
        random.seed({seed}), np.random.seed({seed})
        class Noisy(Dataset):
            rng = None
            def __len__(self):
                return len(X)
            def __getitem__(self, index):
                return {sample}, Y[index]  # here
        def hide(rows):  # here
            x, y = default_collate(rows)
            return x * torch.from_numpy(np.random.rand(*x.shape) < 0.8), y
        def mix(rows):
            x, y = default_collate(random.sample(rows, len(rows)))
            return x.lerp(x.flip(0), random.random() / 4), y
        dataset = Noisy()
        dataset.rng = np.random.RandomState({seed})
    """
    loader = f"loader = DataLoader(dataset, 8, sampler=sampler, collate_fn={collate}, num_workers={workers})"
    before = f"torch.manual_seed({seed})"
    return script(data=data, loader=f"sampler = DistributedSampler(dataset)\n{loader}", before=before)


NOISE = {
    "NumPy's in a dataset": dict(sample="X[index] + torch.tensor(np.random.randn(10)).float()"),
    "Python's in a worker": dict(sample="X[index] + random.random()", workers=1),
    "the dataset's own": dict(sample="X[index] + self.rng.rand()"),
    "NumPy's in a collate function": dict(collate="hide"),
}


@pytest.mark.parametrize("name", NOISE)
def test_a_loaders_noise_that_ranks_share_is_found(check, name):
    assert_found(check(noisy(**NOISE[name])), "rng-shared")


@pytest.mark.parametrize(
    "parts",
    [
        {**NOISE["Python's in a worker"], "collate": "hide", "seed": "rank"},
        dict(collate="mix"),
        dict(sample="X[index] + 0 * random.random()"),
    ],
    ids=["a seed for each rank", "a shuffle and one draw for the batch", "a draw with no effect"],
)
def test_a_loaders_own_or_harmless_draws_are_sound(check, parts):
    assert_sound(check(noisy(**parts)))


def test_shared_augmentation_from_torchs_generator_is_a_warning(check):
    assert_found(check(noisy(sample="X[index].flip(0) if torch.rand(1) < 0.5 else X[index]")), "rng-shared", "warning")
