"""`--resume`: a restarted run against one that went on."""

import os
from pathlib import Path

import pytest
from scripts import script
from verdicts import assert_found, assert_not_checked, assert_sound

import samestep
from samestep.launch.command import Command
from samestep.pipeline.restarts import named_files
from samestep.testing import assert_same

BEFORE = """
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 8, 0.5)
average = [p.detach().clone() for p in net.parameters()]
torch.manual_seed(rank)
first = 0
if sys.argv[1:]:
    saved = torch.load(sys.argv[1])  # here
    first = saved["epoch"] + 1
"""
LOADS = {
    "weights": "net.load_state_dict(saved['net'])",
    "optimizer": "optimizer.load_state_dict(saved['optimizer'])",
    "schedule": "scheduler.load_state_dict(saved['scheduler'])",
    "generators": "torch.set_rng_state(saved['generators'][rank])",
    "saved": "average = saved['average']",
}
STEP = (
    "optimizer.step()\nscheduler.step()\nfor kept, p in zip(average, net.parameters()):\n    kept.lerp_(p.data, 0.01)"
)
SAVE = """
generators = [None] * world
dist.all_gather_object(generators, torch.get_rng_state())
states = dict(net=net.state_dict(), optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict())
if rank == 0:
    torch.save(dict(states, epoch=epoch, generators=generators, average=average), {})
"""
DROPOUT = "net = nn.Sequential(nn.Linear(10, 16), nn.Dropout(0.2), nn.Linear(16, 4))"
RESUME = "train.py last.pt"


def resumable(file="'last.pt'", parts=(), **loads):
    before = BEFORE + "".join(f"    {line}\n" for line in {**LOADS, **loads}.values())
    text = script(**{"net": DROPOUT, "before": before, "step": STEP, "epoch_end": SAVE.format(file), **dict(parts)})
    return text.replace("range(3)", "range(first, 4)")


def test_a_whole_checkpoint_resumes_alike_and_leaves_no_file(check):
    assert_sound(check(resumable(), resume=RESUME), "a restart (12 steps from step 7)")
    assert os.listdir() == ["train.py"]


def test_it_resumes_alike_in_a_copy_of_the_folder(check, monkeypatch):
    monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    Path("last.pt").write_bytes(b"an old checkpoint")
    assert_sound(check(resumable(), resume=RESUME), "a restart")
    assert Path("last.pt").read_bytes() == b"an old checkpoint"


def test_it_resumes_in_a_copy_from_a_folder_that_is_linked(check, monkeypatch):
    monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    Path("../scratch").mkdir()
    Path("../scratch/log").touch()
    Path("out").symlink_to(Path("../scratch").resolve())
    text, resume = (words.replace("last.pt", "out/last.pt") for words in (resumable(), RESUME))
    assert_sound(check(text, resume=resume), "a restart")
    assert os.listdir("out") == ["log"]


@pytest.mark.parametrize("kind", ["weights", "optimizer", "schedule", "generators"])
def test_what_only_rank_0_restores_is_named_with_its_ranks(check, kind):
    report = check(resumable(**{kind: f"if rank == 0: {LOADS[kind]}"}), resume=RESUME)
    finding = assert_found(report, "resume-differs")
    assert (finding.variant, finding.ranks) == (kind, (1,))


def test_a_place_in_the_data_that_only_rank_0_has_is_found(check):
    parts = {"epoch": "sampler.set_epoch(epoch - first * rank)"}
    finding = assert_found(check(resumable(parts=parts), resume=RESUME), "resume-differs")
    assert (finding.variant, finding.ranks, finding.step) == ("samples", (1,), 7)


@pytest.mark.parametrize("kind", ["optimizer", "generators", "saved"])
def test_what_one_device_loses_too_is_a_warning(check, kind):
    finding = assert_found(check(resumable(**{kind: "pass"}), resume=RESUME), "resume-differs", "warning")
    assert finding.variant == kind


def test_a_tensor_that_is_ignored_need_not_come_back(check):
    meter = DROPOUT + "\nnet.register_buffer('num_steps', torch.zeros(1), persistent=False)"
    text = resumable(parts={"net": meter, "reduce": "net.num_steps += 1"})
    assert_sound(check(text, resume=RESUME, ignore="num_steps", steps=3), "a restart")


def test_a_loss_that_one_device_shares_hides_no_other(check):
    text = resumable(generators="pass", optimizer=f"if rank == 0: {LOADS['optimizer']}")
    assert assert_found(check(text, resume=RESUME), "resume-differs").variant == "optimizer"


def test_generators_that_nothing_draws_from_are_no_loss(check):
    assert_sound(check(resumable(generators="pass", parts={"net": "net = nn.Linear(10, 4)"}), resume=RESUME))


def test_the_restart_waits_for_the_file_that_its_command_names(check):
    report = check(resumable("f'epoch-{epoch}.pt'"), resume="train.py epoch-1.pt")
    assert_sound(report, "a restart (12 steps from step 13)")


@pytest.mark.parametrize(
    ("text", "resume", "why"),
    [
        (resumable(), "train.py other.pt", "no optimizer step followed a save that wrote other.pt"),
        (resumable(weights="saved['missing']"), RESUME, "KeyError: 'missing'"),
    ],
    ids=["never saved", "a crash"],
)
def test_a_restart_that_cannot_be_run_is_inconclusive(check, text, resume, why):
    report = check(text, resume=resume)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert why in report.reason


def test_one_device_resumes_from_a_checkpoint_of_another_number(check):
    text = resumable("f'step-{scheduler.last_epoch}.pt'", generators="pass")
    assert_found(check(text, resume="train.py step-6.pt"), "resume-differs", "warning")


def test_a_save_to_memory_counts_only_once_it_reaches_a_file(check):
    step = STEP + "\nimport io\ntorch.save(X, io.BytesIO())"
    text = resumable(parts={"step": step}).replace("torch.load(sys.argv[1])", "torch.load('last.pt')")
    assert_sound(check(text, resume="train.py resume"), "a restart (12 steps from step 7)")


def test_without_the_command_a_restart_is_not_checked(check):
    assert_not_checked(check(resumable()), "--resume")


def test_a_kept_restart_is_judged_again_and_assert_same_takes_the_command(check):
    report = check(resumable(optimizer=f"if rank == 0: {LOADS['optimizer']}"), resume=RESUME, keep=True)
    assert samestep.judge(report.folder).findings == report.findings
    with pytest.raises(AssertionError, match="resume-differs"):
        assert_same("train.py", resume=RESUME, device="cpu")


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--resume last.pt", ("last.pt",)),
        ("--resume=out/checkpoint-4 --lr 0.1", ("out/checkpoint-4",)),
        ("ckpt_path=step_500", ("step_500",)),
        ("--init_from=resume --start-epoch 3 --rate 1e-4", ()),
    ],
)
def test_the_files_that_a_resume_command_names(more, expected):
    command = ("train.py", "--data", "data/train.bin")
    assert named_files(Command(command), Command((*command, *more.split()))) == expected
