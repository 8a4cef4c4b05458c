"""The rules of evidence: our failure is ours, an error needs proof, and advice is checked before it is given."""

from pathlib import Path
from textwrap import dedent

import pytest
from scripts import AVERAGE, OWN_SEED, no_loader, script

SUM = "for p in net.parameters():\n    dist.all_reduce(p.grad)\n"
OBSERVED = "torch._C._len_torch_dispatch_stack()"
CUDA = {"start": 'dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")'}


def raised(report):
    return [(finding.cause, finding.severity) for finding in report.findings if finding.severity != "note"]


def test_a_crash_that_only_the_observers_cause_is_ours_even_beside_a_real_fault(check):
    report = check(script(wrap="model = net", epoch_end=f"dist.barrier()\nassert not {OBSERVED}"))
    assert (report.verdict, raised(report)) == ("inconclusive", [("gradient-not-synced", "warning")])
    assert "a fault in samestep" in report.reason
    assert "crashed" not in report.reason


def test_the_unobserved_run_is_protected_and_goes_only_as_far_as_the_crash(check):
    report = check(script(step=f"print('step')\nopen('out', 'w')\noptimizer.step()\nassert not {OBSERVED}"))
    log = next(Path(report.folder).glob("*-unobserved/output.log")).read_text()
    assert (log.count("step"), Path("out").exists()) == (4, False)


def test_a_crash_of_the_replay_alone_is_ours_and_asks_for_no_single_command(check):
    report = check(script(loss="assert len(x) == 8\nloss = F.cross_entropy(model(x), y)"))
    assert "samestep's replay on 1 rank failed" in report.reason
    assert "--single" not in report.reason


def test_single_is_not_advised_when_it_was_given(check):
    report = check(script(before="assert world > 1"), single="train.py")
    assert "the 1-rank run failed" in report.reason
    assert "--single" not in report.reason


def test_a_crash_that_a_virtual_gpu_causes_is_the_stand_ins(check):
    before = "if torch.cuda.is_available():\n    torch.cuda.get_device_properties(0).warp_size"
    report = check(script(**CUDA, before=before))
    assert (report.verdict, "stand-ins" in report.reason) == ("inconclusive", True)


def test_a_crash_that_needs_no_virtual_gpu_is_the_scripts(check):
    assert "observers and virtual GPUs off" in check(script(**CUDA, before="{}['missing']")).reason


def test_nothing_is_inferred_from_a_step_that_never_finished(check):
    optimizer = """
        class Broken(torch.optim.SGD):
            def step(self):
                raise RuntimeError("before its reduction")
        optimizer = Broken(net.parameters(), lr=0.1)
    """
    report = check(script(wrap="model = net", optimizer=optimizer))
    assert (report.verdict, report.findings) == ("inconclusive", ())


def test_a_dead_thread_ends_the_wait_and_its_traceback_is_shown_at_once(check):
    before = "import threading\nthreading.Thread(target=lambda: 1 / 0).start()\ntime.sleep(999)"
    said = []
    report = check(script(before=before), progress=said.append)
    assert "a thread crashed" in report.reason
    first = next(index for index, text in enumerate(said) if "ZeroDivisionError" in text)
    assert any(text.startswith("recording: starting, ") for text in said[first + 1 :])


def test_a_constant_that_only_looks_like_a_batch_size_is_left_alone(check):
    loss = "loss = F.cross_entropy(B * torch.tanh(9 * model(x.view(batch_size, -1)) / B), y)"
    report = check(script(before="B = batch_size = 8", loss=loss))
    assert (report.verdict, raised(report)) == ("same", [])
    assert "batch_size went from 8 to 16 in the reference" in report.altered


def test_leaving_a_true_batch_size_alone_does_not_hide_a_missing_division(check):
    loss = 'loss = F.cross_entropy(model(x), y, reduction="sum") / batch_size'
    report = check(script(before="batch_size = 8", wrap="model = net", loss=loss, reduce=SUM))
    assert raised(report) == [("gradient-scale", "error")]


def test_a_difference_after_a_wrong_join_is_a_warning_in_an_inconclusive_report(check):
    net = """
        class Net(nn.Linear):
            def forward(self, x, owners, targets):
                return F.mse_loss(super().forward(x)[owners], targets)
        net = Net(10, 4)
    """
    loss = "loss = model(x, torch.randint(8, (5,)), x[:5, :4])"
    report = check(script(**no_loader("torch.randint(96, (8,))"), before=OWN_SEED, net=net, loss=loss))
    assert (report.verdict, raised(report)) == ("inconclusive", [("unexplained", "warning")]), report.script_output
    assert "another order gives another gradient" in report.reason


def test_a_count_taken_before_the_inputs_were_replaced_is_not_the_ranks_factor(check):
    loss = 'count = len(y)\nloss = F.cross_entropy(model(x), y, reduction="sum") / count'
    report = check(script(**no_loader("torch.randint(96, (8,))"), before=OWN_SEED, loss=loss))
    assert report.errors == ()


def test_the_ranks_own_factor_survives_the_control_on_one_shard(check):
    loss = "loss = F.cross_entropy(model(x), y) / world  # here"
    (finding,) = check(script(**no_loader("torch.randint(96, (8,))"), before=OWN_SEED, loss=loss)).findings
    assert (finding.cause, "# here" in finding.locations[0].text) == ("gradient-scale", True)


CLIPS = {
    "by norm": "norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()\n"
    "for p in net.parameters():\n    p.grad *= min(1, 0.01 / norm)",
    "by value": "for p in net.parameters():\n    p.grad.clamp_(-1e-3, 1e-3)",
    "each tensor": "for p in net.parameters():\n    p.grad = p.grad * (0.01 / p.grad.norm()).clamp(max=1)",
}


@pytest.mark.parametrize("clip", CLIPS)
def test_a_sum_is_found_behind_any_clip_and_a_mean_is_not(check, clip):
    (finding,) = check(script(wrap="model = net", reduce=SUM + CLIPS[clip]), steps=3).findings
    assert (finding.cause, "is 2 times" in finding.message) == ("gradient-scale", True)
    assert check(script(wrap="model = net", reduce=f"{AVERAGE}\n{CLIPS[clip]}"), steps=3).verdict == "same"


DECAY = "\nfor p in net.parameters():\n    p.grad += 0.01 * p.data"


def test_a_term_added_to_the_gradient_does_not_hide_a_sum_behind_a_clip(check):
    (finding,) = check(script(wrap="model = net", reduce=SUM + CLIPS["by norm"] + DECAY), steps=3).findings
    assert (finding.cause, "is 2 times" in finding.message) == ("gradient-scale", True)
    assert check(script(reduce=CLIPS["by norm"] + DECAY), steps=3).verdict == "same"


def test_there_is_no_same_if_the_look_behind_a_clip_fails(check):
    reduce = f"{SUM}assert net[0].weight.grad.norm() > 1e-4\n{CLIPS['by norm']}"
    report = check(script(wrap="model = net", reduce=reduce), steps=3)
    assert (report.verdict, "may hide a wrong scale" in report.reason) == ("inconclusive", True)


def test_layers_with_different_wrong_scales_are_found_behind_a_clip_of_each_tensor(check):
    reduce = f"{SUM}net[0].weight.grad *= world\n{CLIPS['each tensor']}"
    assert check(script(wrap="model = net", reduce=reduce), steps=3).verdict == "different"


def test_a_wrong_scale_and_a_wrong_weighting_are_both_named_behind_a_clip(check):
    loss = "loss = F.cross_entropy(model(x), y, weight=torch.tensor([1, 5, 0.2, 2])) * world"
    report = check(script(loss=loss, reduce=CLIPS["by norm"]), steps=3)
    assert raised(report) == [("loss-weighting", "error"), ("gradient-scale", "error")]


COUNTER = {
    "wrap": 'net.register_buffer("seen", torch.zeros(10))\nmodel = DDP(net, broadcast_buffers=False)',
    "step": "optimizer.step()\nnet.seen += x.sum(0)",
}


def test_ignore_hides_a_tensor_and_lists_it(check, workspace):
    assert raised(check(script(**COUNTER))) == [("state-not-synced", "error")]
    (workspace / "pyproject.toml").write_text('[tool.samestep]\nignore = ["se*"]\n')
    report = check(script(**COUNTER), ignore="missing")
    assert (report.verdict, report.ignored) == ("same", ("seen", "nothing that matches 'missing'"))


def test_ignoring_everything_is_never_the_same(check):
    assert check(script(), ignore=["*"]).verdict == "inconclusive"


def test_a_tensor_that_training_never_reads_does_not_block_the_comparison(check):
    report = check(script(**COUNTER), allow=["state-not-synced"])
    assert (report.verdict, report.steps_compared) == ("same", 12)


def test_a_gather_and_the_factor_that_made_up_for_it_are_one_finding(check):
    loss = """
        z = model(x)
        parts = [torch.empty_like(z) for _ in range(world)]
        dist.all_gather(parts, z)
        parts[rank] = z
        loss = (z @ torch.cat(parts).T).square().mean() * world
    """
    (finding,) = check(script(loss=loss, optimizer="optimizer = torch.optim.Adam(net.parameters())")).findings
    assert (finding.cause, finding.confirmed, "divide the loss by 2" in finding.help) == (
        "cross-sample-loss",
        True,
        True,
    )


def test_a_fault_in_a_library_shows_its_line_and_version_and_advice_that_fits(check, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "tiny_losses-1.2.dist-info").mkdir(parents=True)
    (site / "tiny_losses-1.2.dist-info" / "METADATA").write_text("Name: tiny-losses\nVersion: 1.2\n")
    (site / "tiny_losses.py").write_text(
        "from torch.nn.functional import *\ndef loss(z):\n"
        "    return batch_norm(z, None, None, training=True).sin().mean()"
    )
    imports = f"sys.path.append({str(site)!r})\nimport tiny_losses"
    (finding,) = check(script(before=imports, loss="loss = tiny_losses.loss(model(x))")).findings
    (inside,) = finding.library_locations
    assert (inside.package, inside.line, "batch_norm(z" in inside.text) == ("tiny-losses 1.2", 3, True)
    assert "tiny_losses.loss" in finding.locations[0].text
    assert (finding.fix, "SyncBatchNorm" in finding.help) == (None, False)


def test_a_script_that_calls_the_wrapper_is_not_told_to(check):
    backward = "optimizer.zero_grad()\nloss.backward()\nnet(x).square().mean().backward()"
    (finding,) = check(script(backward=backward)).findings
    assert (finding.cause, "call the wrapper" in finding.help) == ("gradient-not-synced", False)


@pytest.mark.parametrize("width", [16, 24])
def test_a_mismatch_under_fsdp2_points_at_the_branch_and_the_call_that_a_rank_skipped(check, width):
    net = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.extra, self.last = nn.Linear(10, 16), nn.Linear(16, 16), nn.Linear(16, {width})
            def forward(self, x):
                hidden = self.first(x)
                if rank == 0 or epoch == 0:
                    hidden = self.extra(hidden)
                return self.last(hidden)
        net = Net()
    """
    wrap = "from torch.distributed.fsdp import fully_shard\n"
    wrap += "for part in (*net.children(), net):\n    model = fully_shard(part)"
    finding = check(script(net=net, wrap=wrap)).findings[0]
    lines = [place.text.strip() for place in finding.locations[:2]]
    assert (finding.cause, lines) == (
        "collective-mismatch",
        ["hidden = self.extra(hidden)", "if rank == 0 or epoch == 0:"],
    )


def test_the_global_batch_counts_accumulation(check):
    backward = "optimizer.zero_grad()\nfor x, y in window:\n    F.cross_entropy(model(x), y).backward()"
    report = check(script(batches="for window in zip(*[iter(loader)] * 3):", loss="", backward=backward))
    assert report.changes[0] == "global batch 24 -> 48"


def test_a_global_batch_that_follows_a_rewritten_size_is_not_claimed_to_grow(check):
    backward = """
        optimizer.zero_grad()
        num_parts = 16 // (batch_size * world)
        for _ in range(num_parts):
            rows = torch.randint(96, (batch_size,))
            (F.cross_entropy(model(X[rows]), Y[rows]) / num_parts).backward()
    """
    parts = {"loader": "batch_size = 4", "epoch": "", "batches": "for _ in range(5):", "before": OWN_SEED}
    report = check(script(**parts, loss="", backward=backward))
    assert (report.verdict, report.changes[0]) == ("same", "samples in each forward pass 4 -> 8 over all ranks")


def test_a_buffer_that_follows_the_shard_is_found_though_the_inputs_were_handed_over(check):
    parts = dict(
        no_loader("torch.randint(96, (8,))"),
        before=OWN_SEED,
        wrap='net.register_buffer("centre", torch.zeros(4))\nmodel = DDP(net)',
        loss="loss = F.cross_entropy((out := model(x)) - net.centre, y)",
        step="optimizer.step()\nnet.centre.lerp_(out.detach().mean(0), 0.1)",
    )
    assert raised(check(script(**parts))) == [("state-not-synced", "error")]


def test_a_random_crop_of_the_same_samples_is_no_sharing_of_work(check):
    loader = "loader = DataLoader(dataset, 8, shuffle=True)\nrng = random.Random(rank)"
    loss = "start = rng.randrange(400)\nloss = F.cross_entropy(model(x[:, start : start + 10]), y)"
    report = check(script(data="dataset = TensorDataset(torch.randn(96, 410), Y)", loader=loader, epoch="", loss=loss))
    assert report.findings[0].cause == "data-duplicated"


UNSHUFFLED = {
    "loader": "loader = DataLoader(dataset, 8, sampler=DistributedSampler(dataset, shuffle=False))",
    "epoch": "if epoch:\n    break",
}


def test_noise_and_batch_norm_do_not_make_the_order_of_rows_matter(check):
    noisy = "loss = F.cross_entropy(model(x + torch.randn_like(x)), y)"
    assert check(script(**UNSHUFFLED, before=OWN_SEED, loss=noisy)).verdict == "same"
    net = "net = nn.Sequential(nn.Linear(10, 4), nn.BatchNorm1d(4))"
    assert raised(check(script(**UNSHUFFLED, net=net))) == [("batch-statistics", "error")]


def test_a_rewrite_that_may_be_one_terms_divisor_is_never_dropped_in_silence(check):
    loss = "out = model(x)\nloss = F.cross_entropy(out, y) + out.square().sum() * world / batch_size"
    assert check(script(before="batch_size = 8", loss=loss)).verdict != "same"


def test_there_is_no_same_if_the_replay_in_one_devices_order_fails(check):
    loss = "assert epoch or len(x) == 8 or not torch.equal(x[1], X[1])\nloss = F.cross_entropy(model(x), y)"
    report = check(script(**UNSHUFFLED, loss=loss))
    assert (report.verdict, "in another order" in report.reason) == ("inconclusive", True)


def test_a_constant_that_only_looks_like_a_world_size_brings_no_error(check):
    start = 'size = 2\ndist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)'
    report = check(script(start=start, loss="loss = F.cross_entropy(model(x * size), y)"))
    assert (report.verdict, report.errors, "rewrote size" in report.reason) == ("inconclusive", (), True)


def test_the_variable_that_is_passed_as_the_world_size_is_no_guess(check):
    start = 'size = 2\ndist.init_process_group(\n"gloo", rank=int(os.environ["RANK"]),\nworld_size=size)'
    report = check(script(start=start, reduce="net[0].weight.grad /= size"))
    assert raised(report) == [("gradient-scale", "error")]


def large_dataset(size, order):
    """Too many samples to read them all. Each is made from its number, and `order` lists the numbers."""
    return f"""
        class Numbered(Dataset):
            numbers = {order.format(size=size)}
            def __len__(self):
                return len(self.numbers)
            def __getitem__(self, index):
                number = int(self.numbers[index])
                return torch.tensor([float(digit) / 9 for digit in f"{{number:010}}"]), number % 4
        dataset = Numbered()
    """


OWN_ORDER = "np.random.default_rng(rank).permutation({size})"


@pytest.mark.parametrize(
    ("size", "order", "expected"),
    [
        (20_000, OWN_ORDER, [("data-duplicated", "error")]),
        (2_000_000, OWN_ORDER + " + rank * {size}", [("data-duplicated", "warning")]),
        (5_000, OWN_ORDER + " + rank * {size}", []),  # so few that a busy machine reads them all in time
        (20_000, "np.random.default_rng(0).permutation({size})", []),
    ],
    ids=["shuffled by rank", "too large to tell", "made by rank", "shuffled alike"],
)
def test_a_large_dataset_in_an_order_of_each_ranks_own(check, size, order, expected):
    report = check(script(data=large_dataset(size, order)))
    assert raised(report) == expected
    assert ("sharding" in report.checked) == (not expected)
    for finding in report.findings:
        assert "same order on every rank" in finding.help
        assert "permutation" in finding.locations[-1].text


def test_a_list_that_is_repeated_and_then_cut_by_hand_is_not_shuffled(check):
    data = large_dataset(3001, "np.tile(np.arange({size}), 4)[rank::world]")
    report = check(script(data=data, loader="loader = DataLoader(dataset, batch_size=8, shuffle=True)", epoch=""))
    assert raised(report) == []


SHARDED, WHOLE = "sampler=sampler", "shuffle=True"


@pytest.mark.parametrize(
    ("first", "second", "faulty"),
    [(SHARDED, WHOLE, "Extra"), (WHOLE, SHARDED, "TensorDataset"), (SHARDED, SHARDED, "")],
)
def test_each_of_two_loaders_is_audited(check, first, second, faulty):
    loader = f"""
        class Extra(TensorDataset): ...
        sampler = DistributedSampler(dataset)
        loader = DataLoader(dataset, batch_size=6, {first})
        extra = DataLoader(Extra(torch.randn(96, 10)), batch_size=6, {second})
    """
    loss = "loss = F.cross_entropy(model(x + noise), y)"
    report = check(script(loader=loader, batches="for (x, y), (noise,) in zip(loader, extra):", loss=loss))
    assert raised(report) == [("data-duplicated", "error")] * bool(faulty)
    assert all(f"the loader of {faulty}," in finding.notes[0] for finding in report.findings)


def test_a_second_loader_is_no_second_epoch(check):
    loader = """
        loader = DataLoader(dataset, batch_size=2, sampler=(sampler := DistributedSampler(dataset)))
        extra = DataLoader(-X, batch_size=2, sampler=sampler)
    """
    batches = "for (x, y), noise in itertools.islice(zip(loader, extra), 5 if epoch == 0 else 0):"
    report = check(script(loader=loader, batches=batches, loss="loss = F.cross_entropy(model(x + noise / 2), y)"))
    assert report.verdict == "same"
    assert "epoch order" not in report.checked


def test_a_replayed_draw_stays_within_the_bounds_that_the_script_gave(check):
    loss = """
        table = torch.ones(80 // len(x))
        loss = F.cross_entropy(model(x * table[torch.randint(len(table), (1,))]), y)
    """
    assert check(script(loss=loss, before=OWN_SEED)).verdict == "same"


def test_a_script_that_is_saved_during_the_check_gets_no_verdict(check):
    def save_before_the_replay(progress):
        if progress == "replaying on 1 rank":
            Path("train.py").write_text(script(loss="loss = 2 * F.cross_entropy(model(x), y)"))

    report = check(script(), progress=save_before_the_replay)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert report.reason.startswith("train.py changed during the check")


def test_a_run_that_starts_no_worker_without_gpus_does_not_clear_the_script(check):
    text = dedent("""
        import torch

        def work(rank, count):
            torch.distributed.init_process_group("nccl", "tcp://127.0.0.1:29500", rank=rank, world_size=count)
            torch.nn.Linear(3, 3).cuda(rank)(torch.ones(4, 3).cuda(rank)).t().view(-1)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, (torch.cuda.device_count(),), torch.cuda.device_count())
    """)
    report = check(text, "python train.py", n=2)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert "also with samestep's observers off" in report.reason
