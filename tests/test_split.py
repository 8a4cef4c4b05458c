"""The rest of the step, and the reference, for models that are split. A fault is at `# here`."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from scripts import AVERAGE, script
from split_scripts import context, dtensor, experts, fsdp1, lines, pipelining, plain_shards, sends, split_script, zero
from verdicts import assert_found, assert_sound

ALL = [dtensor, fsdp1, zero, plain_shards, sends, pipelining, experts, context]
SEQUENCES = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import *
    mesh = init_device_mesh("cuda", (world,))
    tokens = torch.randint(0, 12, (96, 9))
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])
"""
# No sampler: all ranks read the same rows.
SEQUENCE_PARALLEL = dict(
    start='dist.init_process_group("nccl")',
    data=SEQUENCES,
    loader="loader = DataLoader(dataset, 8, shuffle=True)",
    epoch="",
    net="net = nn.Sequential(nn.Embedding(12, 8), nn.LayerNorm(8), nn.Identity(), nn.Linear(8, 12)).cuda()",
    wrap="""
        plan = {
            "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "1": SequenceParallel(),
            "3": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        }
        model = parallelize_module(net, mesh, plan)
    """,
    optimizer="optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)",
    loss="optimizer.zero_grad()",
    backward="with loss_parallel():\n    F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()",
)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def two_ranks(layout, cause=None, **changes):
    scripts = (split_script(layout, seed, cause, **changes) for seed in range(1, 99))
    return next(found.text for found in scripts if found.num_ranks == 2)


def test_partial_gradients_and_a_split_loss_agree_with_one_device(check):
    report = check(script(**SEQUENCE_PARALLEL), steps=4)
    assert_sound(report, "updates")
    assert (
        report.layout == "layers cut into slices. Ranks with the same data: 0+1. With the same part of the model: none"
    )


def test_dropout_on_a_dtensor_is_not_blamed_for_the_cpus_generators(check):
    net = SEQUENCE_PARALLEL["net"].replace("Identity()", "Dropout(0.3)")
    seeds = "torch.manual_seed(rank)"
    loader = "loader = DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0))"
    report = check(script(**{**SEQUENCE_PARALLEL, "net": net, "before": seeds, "loader": loader}), steps=3)
    assert_sound(report, "gradients against one device")
    assert any("dropout on DTensors" in entry for entry in report.altered)


@pytest.mark.parametrize("layout", [plain_shards, *slow(dtensor, fsdp1, sends, pipelining, experts)])
def test_dropout_inside_a_split_model_raises_no_alarm(check, layout):
    def with_dropout(net):
        hook = "part.register_forward_hook(lambda _, __, out: F.dropout(out, 0.2))"
        return lines(net, f"for part in net:\n    if type(part).__name__ in ('Block', 'Mixture'):\n        {hook}")

    before = "torch.manual_seed(replica)"
    report = check(two_ranks(layout, net=with_dropout, before=before), steps=3)
    assert_sound(report, "gradients against one device")


@pytest.mark.parametrize("layout", [plain_shards, *slow(dtensor, sends, pipelining)])
def test_partners_may_draw_their_batches_with_no_loader(check, layout):
    batches = "for x, y in ((X[i], Y[i]) for i in (torch.randint(96, (24,)) for _ in range(5))):"
    assert_sound(check(two_ranks(layout, loader="", epoch="", batches=batches), steps=3), "gradients against")


@pytest.mark.parametrize("layout", [sends, *slow(*(layout for layout in ALL if layout is not sends))])
def test_scores_and_each_ranks_own_checkpoint_raise_no_alarm(check, layout):
    scored = (
        ""
        if layout in (pipelining, context)
        else """
        with torch.no_grad():
            if (out := model(X[:24])) is not None:
                print(f"loss {F.cross_entropy(out, Y[:24]).item():.4f}")
    """
    )
    saved = "model.save_checkpoint('out')" if layout is zero else "torch.save(net.state_dict(), f'{rank}.pt')"
    saved = saved.replace("net.", "model.") if layout is fsdp1 else saved
    assert_sound(check(two_ranks(layout, epoch_end=lines(scored, saved)), steps=6), "gradients against one device")


@pytest.mark.parametrize("layout", [plain_shards, *slow(dtensor, fsdp1, zero, sends, experts)])
def test_a_check_can_begin_at_a_later_step(check, layout):
    assert_sound(check(two_ranks(layout), steps=3, from_step=3), "gradients against one device")


@pytest.mark.parametrize("layout", [plain_shards, *slow(dtensor, fsdp1, sends)])
def test_an_optimizer_that_takes_a_norm_over_one_ranks_piece_is_found(check, layout):
    optimizer = """
        class Normalised(torch.optim.SGD):
            @torch.no_grad()
            def step(self):
                held = [p for p in self.param_groups[0]["params"] if p.grad is not None]
                local = [[t.to_local() if hasattr(t, "to_local") else t for t in (p, p.grad)] for p in held]
                for weight, gradient in local:
                    weight -= 0.05 * gradient / (1e-6 + gradient.norm())

        optimizer = Normalised(net.parameters(), lr=0.05)
    """
    report = check(two_ranks(layout, optimizer=optimizer, step="optimizer.step()  # here"), steps=3)
    if layout is sends:  # a stage holds whole tensors
        assert_sound(report, "updates")
    else:
        assert_found(report, "update-differs")


@pytest.mark.parametrize("layout", [plain_shards, *slow(fsdp1, zero, sends)])
@pytest.mark.parametrize("loads_optimizer", [False, *slow(True)])
def test_a_restart_is_followed_on_every_rank(check, layout, loads_optimizer):
    save = "torch.save([net.state_dict(), optimizer.state_dict()], f'{rank}.pt')"
    load = "weights, state = torch.load(f'{rank}.pt')  # here\n    net.load_state_dict(weights)"
    load += "\n    optimizer.load_state_dict(state)" * loads_optimizer
    if layout is fsdp1:
        save, load = save.replace("net.", "model."), load.replace("net.", "model.")
    if layout is zero:
        save, load = (
            "model.save_checkpoint('out')",
            f"model.load_checkpoint('out', load_optimizer_states={loads_optimizer})  # here",
        )
    text = two_ranks(layout, epoch_end=save, before=lambda own: lines(own, f"if sys.argv[1:]:\n    {load}"))
    text = text.replace("in range(3):", "in range(len(sys.argv[1:]), 3):")
    report = check(text, steps=3, resume="train.py again")
    if loads_optimizer:
        assert_sound(report, "a restart")
    else:
        assert_found(report, "resume-differs", "warning")


DEGREES = {
    "flag": ("int(sys.argv[2])", "train.py --tensor-model-parallel-size 2"),
    "default": (
        "(p := __import__('argparse').ArgumentParser()).add_argument('--tp', default=2) and p.parse_args().tp",
        "train.py",
    ),
    "file": ("__import__('json').load(open('job.json'))['distributed']['tp_size']", "train.py"),
    "environment": ("int(os.environ['TP_SIZE'])", "train.py"),
    "constant": ("2", "train.py"),
}


def with_degree(source, name="TP"):
    text = two_ranks(plain_shards, start=f'{name} = {source}\ndist.init_process_group("gloo")')
    return text.replace("tp = min(2, world)", f"tp = {name}\nassert tp == world")


@pytest.mark.parametrize("where", ["file", *slow(*(name for name in DEGREES if name != "file"))])
def test_a_degree_is_set_to_one_wherever_the_script_gets_it_from(check, where, monkeypatch):
    Path("job.json").write_text(json.dumps({"distributed": {"tp_size": 2}, "layers": 2}))
    if where == "environment":
        monkeypatch.setenv("TP_SIZE", "2")
    source, command = DEGREES[where]
    report = check(with_degree(source), command, steps=2)
    assert_sound(report, "gradients against one device")
    assert sum("went from 2 to 1" in entry for entry in report.altered) == 1, report.altered


def test_following_a_script_that_never_trains_adds_nothing_to_its_output():
    program = """
        import logging, os
        from samestep.probes import degrees
        from samestep.recording.plan import Changes

        os.kept_to_the_end = logging.StreamHandler()
        degrees.Degrees(Changes(degrees_dividing=2), None).rewrite_constants("/nowhere")
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, check=True)
    assert done.stderr == ""


def test_a_number_that_only_looks_like_a_degree_raises_no_alarm(check):
    loss = "loss = (model(x)[:, 0] - y).abs().pow(mp).mean()"
    report = check(two_ranks(plain_shards, start='mp = 2\ndist.init_process_group("gloo")', loss=loss), steps=2)
    assert (report.verdict, report.errors) == ("inconclusive", ())
    assert "samestep rewrote mp" in report.reason


def test_ignoring_the_parts_of_a_model_does_not_cut_the_check_short(check):
    report = check(two_ranks(plain_shards), steps=5, ignore=["*.up", "*.down"])
    assert_sound(report, "gradients against one device")
    assert report.steps_compared >= 5


@pytest.mark.parametrize(
    ("divisor", "advice"),
    [("tp", "once only"), pytest.param("tp**3", "multiply the loss by 8", marks=pytest.mark.slow)],
)
def test_a_pipeline_that_divides_twice_is_not_told_to_divide(check, divisor, advice):
    def twice(backward):
        return backward.replace("targets) / count", f"targets) / count / {divisor}")

    report = check(two_ranks(sends, loss="count = 2", backward=twice), steps=2)
    assert [finding.cause for finding in report.errors] == ["gradient-scale"]
    assert advice in report.errors[0].help


def test_a_stage_that_skips_an_update_is_found(check):
    split = split_script(sends, seed=1, step="if not (own and epoch == 1):\n    optimizer.step()  # here")
    report = check(split.text, n=split.num_ranks, steps=6)
    assert [(finding.cause, finding.step) for finding in report.errors] == [("step-skipped", 5)], report.reason


def test_a_degree_with_another_name_needs_single(check):
    text = re.sub(r"\btp\b", "ways", with_degree("int(sys.argv[1])", name="WAYS"))
    report = check(text, "train.py 2", steps=2)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert "--single" in report.reason
    assert_sound(check(text, "train.py 2", steps=2, single="train.py 1"), "gradients against one device")


def test_a_reference_that_builds_only_one_ranks_shard_proves_nothing(check):
    text = two_ranks(plain_shards).replace("replicas, replica, own =", "tp = 2\nreplicas, replica, own = 1, 0, rank  #")
    report = check(re.sub(r"\btp\b", "ways", text), steps=2)
    assert (report.verdict, report.findings) == ("inconclusive", ())


# The ranks hold every other class, and each draws its own rows, so nothing shows that order.
EVERY_OTHER = """
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            parts = [torch.empty_like(x) for _ in range(world)]
            dist.all_gather(parts, x)
            return torch.stack(parts, -1).flatten(-2)

        backward = staticmethod(lambda ctx, grad: grad[..., rank::world])

    class Head(nn.Linear):
        def forward(self, x):
            return Gather.apply(super().forward(x))

    whole = nn.Linear(10, 4)
    torch.manual_seed(rank)
    net = Head(10, 4 // world)
"""


def test_shards_in_an_order_that_nothing_shows_are_no_fault(check):
    report = check(two_ranks(plain_shards, net=EVERY_OTHER, reduce=""), steps=2)
    assert (report.verdict, report.errors) == ("inconclusive", ())
    assert "in which order the ranks hold" in report.reason


def test_their_values_show_that_order_if_the_ranks_were_dealt_one_devices_rows(check):
    dealt = "net.load_state_dict({key: value[rank::world] for key, value in whole.state_dict().items()})"
    assert_sound(check(two_ranks(plain_shards, net=lines(EVERY_OTHER, dealt), reduce=""), steps=2), "gradients against")


def test_stages_that_each_wait_to_receive_are_a_mismatch_and_no_timeout(check):
    swap = "if epoch == 1 and world > 1:\n    dist.recv(torch.empty(1), 1 - rank)  # here"
    finding = assert_found(check(two_ranks(sends, epoch_end=swap)), "collective-mismatch")
    assert "recv from rank 1" in finding.message


def test_stages_with_names_of_their_own_are_matched_in_order(check):
    def renamed(net):
        return net.replace("del layers", "del layers\nnet = nn.Sequential(net) if world > 1 else net").replace(
            "layers[-2].weight = layers[0].weight", ""
        )

    assert_sound(check(two_ranks(sends, net=renamed, reduce=""), steps=3), "gradients against one device")


def test_a_pipeline_whose_model_grows_with_its_stages_is_inconclusive(check):
    def own_stage(net):
        stage = "torch.manual_seed(rank)\nWIDTH = 10\nnet = nn.Sequential(nn.Linear(10, 10), nn.Tanh())"
        return net.replace("del layers", stage)

    report = check(two_ranks(sends, net=own_stage, reduce=""), steps=2)
    assert (report.verdict, report.findings) == ("inconclusive", ())


# Each rank holds some of the classes, and scores all ranks' samples with them.
SHARDED_CLASSES = """
    from torch.distributed.nn.functional import all_gather

    class Head(nn.Linear):
        def forward(self, x):
            scores = super().forward(torch.cat(all_gather(x)))
            return torch.cat(all_gather(scores), 1).chunk(world)[rank]

    body, whole, head = nn.Linear(10, 6), nn.Linear(6, 4), Head(6, 4 // world)
    head.load_state_dict({key: value.chunk(world)[rank] for key, value in whole.state_dict().items()})
    net = nn.Sequential(body, head)
"""


@pytest.mark.parametrize("is_sharded", [False, *slow(True)])
def test_ranks_whose_split_layer_gathers_their_rows_need_samples_of_their_own(check, is_sharded):
    shard = "" if is_sharded else ", 1, 0"
    loader = f"sampler = DistributedSampler(dataset{shard})  # here\nloader = DataLoader(dataset, 8, sampler=sampler)"
    average = (
        "for p in net.parameters():\n    p.grad /= world\nfor p in body.parameters():\n    dist.all_reduce(p.grad)"
    )
    report = check(script(net=SHARDED_CLASSES, wrap="model = net", loader=loader, reduce=average), steps=2)
    if is_sharded:
        assert_sound(report, "gradients against one device")
    else:
        assert_found(report, "data-duplicated")


def test_weights_that_are_sent_to_the_other_ranks_make_no_pipeline(check):
    sent = "for p in net.parameters() if world > 1 else ():\n    dist.recv(p.data, 0) if rank else dist.send(p.data, 1)"
    report = check(script(wrap=f"{sent}\nmodel = net", reduce=AVERAGE), steps=2)
    assert_sound(report, "gradients against one device")
    assert not report.layout


@pytest.mark.parametrize(
    ("limit", "verdict"),
    [("0.1", "same"), pytest.param("0.1 + 3e-4 * (world - 1)", "different", marks=pytest.mark.slow)],
)
def test_only_the_measured_rounding_of_a_large_norm_is_excused(check, limit, verdict):
    net = "net = nn.Sequential(nn.Linear(10, 1500), nn.Tanh(), nn.Linear(1500, 1500), nn.Linear(1500, 4))"
    wrap = "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net)"
    report = check(script(net=net, wrap=wrap, reduce=f"nn.utils.clip_grad_norm_(net.parameters(), {limit})"), steps=2)
    assert report.verdict == verdict, report.findings


@pytest.mark.slow
def test_a_pipeline_that_torch_has_traced_is_matched_with_its_one_stage(check):
    traced = """
        from torch.distributed import pipelining
        cuts = {"3": pipelining.SplitPoint.BEGINNING} if world > 1 else {}
        stage = pipelining.pipeline(net, mb_args=(X[:6],), split_spec=cuts).build_stage(rank, "cpu")
        net, schedule = stage.submod, pipelining.ScheduleGPipe(stage, 4, F.cross_entropy)
    """
    text = two_ranks(pipelining, wrap=traced, backward="schedule.step(*[x][rank:], target=y)", after="")
    assert_sound(check(text, steps=3), "gradients against one device")
