"""Rules on hand-built recordings, and seeded properties of the arithmetic below them."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from samestep.analysis.evidence import Evidence
from samestep.analysis.joining import join
from samestep.causes import catalogue
from samestep.launch.ending import Poll, ending
from samestep.outcomes import in_order, not_checked
from samestep.recording import reader
from samestep.recording.events import (
    FORMAT_VERSION,
    Collective,
    Completed,
    End,
    Input,
    Piece,
    Site,
    Start,
    State,
    Update,
    Value,
)
from samestep.recording.reader import Process, Recording
from samestep.recording.sketch import BLOCK, sketch
from samestep.recording.store import describe
from samestep.recording.writer import Writer
from samestep.rules import judging
from samestep.rules.registry import rules
from samestep.rules.rule import Occasion

SITE = Site("train.py", 7)
SEEDS = range(12)


def judge(evidence):
    return judging.judge(evidence).findings


def value(array, kind="parameter"):
    return Value(describe(array), sketch(array), kind)


def process(rank, world_size, *events):
    return Process([Start(1, 100 + rank, rank, world_size, {}, "gloo"), *events])


def step(gradient, local, rows, match="", weight=1.0):
    return [
        State(1, "train", "Net", {"Net:w": value(np.full(3000, weight))}),
        Input(1, "x", describe(rows), SITE, True, match=match),
        Update(
            1, "SGD1", SITE, ({"lr": 0.1},), {"Net:w": value(gradient, "gradient")}, parts=({"Net:w": sketch(local)},)
        ),
    ]


def findings(locals_, applied, expected, match="equal"):
    count = len(locals_)
    ranks = [process(r, count, *step(applied, local, np.full(4, r))) for r, local in enumerate(locals_)]
    reference = process(0, 1, *step(expected, expected, np.zeros(4 * count), match))
    return judge(Evidence.of(Recording(processes=ranks), Recording(processes=[reference])))


def causes(*gradients):
    return [finding.cause for finding in findings(*gradients)]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_numbers_alone_tell_the_causes_apart(seed):
    rng = np.random.default_rng(seed)
    locals_ = rng.normal(size=(rng.integers(2, 9), 3000))
    mean, counts = locals_.mean(0), 100 + rng.permutation(len(locals_))
    assert causes(locals_, mean * (1 + 1e-6 * rng.normal(size=3000)), mean) == []
    assert causes(locals_, locals_.sum(0), mean) == ["gradient-scale"]
    assert causes(locals_, mean, counts @ locals_ / counts.sum()) == ["loss-weighting"]
    assert causes(locals_, locals_[0], mean) == ["gradient-not-synced"]
    assert causes(locals_, mean, mean + 0.01 * rng.normal(size=3000)) == ["unexplained"]


def test_a_difference_is_only_a_warning_if_the_reference_had_other_inputs():
    locals_ = np.random.default_rng(0).normal(size=(3, 3000))
    (finding,) = findings(locals_[:2], locals_[:2].mean(0), locals_[2], match="differs")
    assert (finding.cause, finding.severity, finding.help) == ("unexplained", "warning", "")


@pytest.mark.parametrize("match", ["differs", "substituted"])
def test_a_reference_that_got_one_shard_alone_proves_no_weighting(match):
    locals_ = np.random.default_rng(0).normal(size=(2, 3000))
    (finding,) = findings(locals_, locals_.mean(0), locals_[0], match=match)
    assert (finding.cause, finding.severity) == ("unexplained", "warning")


@pytest.mark.parametrize("finished", [False, True])
def test_equal_inputs_are_duplicated_data_only_in_a_step_that_finished(finished):
    ones = np.ones(3000)
    *forward, update = step(ones, ones, np.zeros(4))
    events = [*forward, update] if finished else forward
    found = judge(Evidence.of(Recording(processes=[process(rank, 2, *events) for rank in range(2)])))
    assert [finding.cause for finding in found] == (["data-duplicated"] if finished else [])


def test_the_odd_one_of_three_replicas_is_named():
    ones = np.ones(3000)
    ranks = [process(r, 3, *step(ones, ones, np.full(4, r), weight=2.0 if r == 1 else 1.0)) for r in range(3)]
    (finding,) = judge(Evidence.of(Recording(processes=ranks)))
    assert (finding.cause, finding.ranks, finding.subjects) == ("init-differs", (1,), ("w",))


def test_equal_calls_that_never_return_are_the_transports_fault_but_only_after_waiting():
    call = Collective(1, "0", (0, 1), 0, "all_reduce", 8, "float32", SITE)
    ranks = Recording(processes=[process(rank, 2, call) for rank in range(2)])
    assert judge(Evidence.of(ranks)) == ()
    assert [finding.cause for finding in judge(Evidence.of(ranks, stalled=True))] == ["transport-hang"]


def test_a_rank_that_we_stopped_is_not_blamed_for_a_call_that_it_never_made():
    call = Collective(1, "0", (0, 1), 0, "barrier", 0, "", SITE)

    def found(reason):
        return [
            (f.cause, f.ranks)
            for f in judge(Evidence.of(Recording(processes=[process(0, 2, call), process(1, 2, End(1, reason))])))
        ]

    assert found("stopped") == []
    assert found("finished") == [("collective-mismatch", (1,))]


@pytest.mark.parametrize(("members", "is_over"), [((1, 2), False), ((0, 1, 2), True)])
def test_a_run_goes_on_while_ranks_are_in_a_call_that_needs_no_stopped_rank(members, is_over):
    call = Collective(1, "1", members, 0, "all_reduce", 8, "float32", SITE)
    ranks = Recording(processes=[process(0, 3, End(2, "stopped")), process(1, 3, call), process(2, 3, call)])
    assert (ending(Poll(ranks, statuses={}, gone=set(), quiet_seconds=0)) is not None) == is_over


def test_a_sum_that_is_wrong_alike_on_every_rank_is_caught():
    call = Collective(1, "0", (0, 1), 0, "all_reduce", 2, "float32", SITE, reduction="sum", checksum=np.ones(2))

    def found(total):
        ranks = [process(rank, 2, call, Completed(1, "0", 0, np.array(total), ("d",))) for rank in range(2)]
        return [finding.cause for finding in judge(Evidence.of(Recording(processes=ranks)))]

    assert found([2.0, 2.000001]) == []
    assert found([2.0, 1.0]) == ["collective-corrupt"]


@pytest.mark.parametrize("seed", SEEDS)
def test_sketches_keep_distances_add_over_shards_and_miss_no_element(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(1, 5 * BLOCK)).astype(np.float32)
    assert np.linalg.norm(sketch(values)) == pytest.approx(np.linalg.norm(values), rel=0.15)
    cuts = [0, *sorted(rng.integers(0, values.size + 1, 3)), values.size]
    shards = [sketch(values[a:b], offset=a, whole_size=values.size) for a, b in itertools.pairwise(cuts)]
    assert sum(shards) == pytest.approx(sketch(values), abs=1e-3)
    changed = values.copy()
    changed[rng.integers(values.size)] += 1
    assert np.linalg.norm(sketch(changed) - sketch(values)) > 0.8


@pytest.mark.parametrize("seed", SEEDS)
def test_joining_undoes_splitting_along_any_axis(seed):
    rng = np.random.default_rng(seed)
    whole = rng.normal(size=rng.integers(3, 8, size=3))
    parts = np.array_split(whole, rng.integers(2, 4), axis=rng.integers(3))
    assert np.array_equal(join(parts, np.zeros_like(whole)), whole)


def test_a_half_written_event_waits_for_the_next_poll(workspace):
    writer, follower = Writer(workspace, "rank"), reader.Follower(workspace)
    event = Collective(1, "0", (0, 1), 0, "barrier", 0, "", SITE)
    writer.write(event)
    writer.write(replace(event, number=1))
    writer.close()
    whole = Path("rank.jsonl").read_bytes()
    Path("rank.jsonl").write_bytes(whole[:-9])
    follower.poll()
    assert follower.recording.everywhere(Collective) == [event]
    Path("rank.jsonl").write_bytes(whole)
    follower.poll()
    assert follower.recording.everywhere(Collective) == [event, replace(event, number=1)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_weighting_that_only_takes_noise_under_the_tolerance_is_no_cause(seed):
    rng = np.random.default_rng(seed)
    mean, apart, noise = rng.normal(size=(3, 3000))
    locals_ = [mean + apart / 100, mean - apart / 100]
    assert "loss-weighting" not in causes(locals_, mean, mean + 4.5e-5 * (apart + noise))
    assert causes(locals_, mean, mean + 1e-4 * apart + 1e-6 * noise) == ["loss-weighting"]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_recording_of_each_format_still_opens_and_is_judged(version):
    folder = Path(__file__).parent / "data" / f"recording-{version}"
    ranks, reference = (reader.read(folder / name) for name in ("ranks", "reference"))
    assert [finding.cause for finding in judge(Evidence.of(ranks, reference))] == ["gradient-scale"]


def test_a_newer_format_is_refused(workspace):
    Path("rank.jsonl").write_text('{"format": 99}\n')
    Path("rank.arrays").touch()
    with pytest.raises(ValueError, match="has format 99"):
        reader.read(workspace)


def test_the_sharded_values_of_an_old_recording_become_pieces():
    old, new = (
        reader.read(Path(__file__).parent / "data" / name / "ranks") for name in ("recording-1-fsdp", "recording-3")
    )
    for kind, field in ((State, "values"), (Update, "gradients")):
        pieces = [
            [{name: (v.piece, v.sharded) for name, v in getattr(rank.of(kind)[0], field).items()} for rank in run.ranks]
            for run in (old, new)
        ]
        assert pieces[0] == pieces[1]
        assert pieces[0][1]["Linear:weight"] == (Piece(whole=(5, 4), start=(3, 0)), True)


def test_every_rule_ends_and_only_those_that_passed_are_in_order():
    ones = np.ones(3000)
    ranks = Recording(processes=[process(rank, 2, *step(ones, ones, np.full(4, rank))) for rank in range(2)])
    reference = Recording(processes=[process(0, 1, *step(ones, ones, np.zeros(8), "equal"))])
    alone, compared = (judging.judge(Evidence.of(ranks, run)).outcomes for run in (None, reference))
    asked = {cause for cause, rule in rules().items() if Occasion.CHECK in rule.occasions}
    assert {outcome.cause for outcome in alone} == {outcome.cause for outcome in compared} == asked
    assert not any("did not conclude" in entry for entry in not_checked([*alone, *compared]))
    assert in_order(alone) == ("initial weights", "learning rate", "replicas")
    assert in_order(compared) == ("gradients against one device (within 0)", *in_order(alone), "buffers")
    statuses = [{outcome.cause: outcome.status.status for outcome in found} for found in (alone, compared)]
    assert [found["gradient-scale"] for found in statuses] == ["skipped", "passed"]


def test_each_rule_is_named_after_its_page_and_has_a_place_of_its_own():
    found = rules().values()
    assert {name for name, cause in catalogue().items() if cause.path.parent.parent.name != "logs"} == set(rules())
    assert {symptom for rule in found for symptom in rule.symptoms} <= set(rules())
    assert len({rule.priority for rule in found}) == len(found)


def test_rules_hold_no_frameworks_wording_and_the_pipeline_no_cause():
    source = Path(judging.__file__).parent.parent
    for file in (source / "rules").glob("*.py"):
        assert not re.search(r"torch|\bnn\.|\btf\.|DDP|Distributed[SD]|Keras|GradScaler|_grad\(", file.read_text()), (
            file
        )
    for file in (source / "pipeline").glob("*.py"):
        assert not [cause for cause in rules() if f'"{cause}"' in file.read_text().replace('["batch-statistics"]', "")]
