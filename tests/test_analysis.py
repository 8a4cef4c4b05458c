"""The concepts below the rules, on hand-built values."""

import itertools

import numpy as np
import pytest

from samestep import outcomes
from samestep.analysis import op_kinds, replicas, reproduction
from samestep.analysis.layout import Layout
from samestep.analysis.shards import Shards
from samestep.findings import Finding
from samestep.outcomes import Outcome, Passed, Skipped
from samestep.recording import names
from samestep.recording.events import Backward, Epoch, Fetch, Input, Op, Piece, Start, State, Summary, Update, Value
from samestep.recording.plan import Changes
from samestep.recording.reader import Process, Recording
from samestep.recording.sketch import sketch
from samestep.recording.snapshot import Snapshot
from samestep.recording.store import describe


def rows(whole, start, end):
    part, piece = whole[start:end], Piece(whole.shape, (start, 0))
    return Value(
        describe(part), sketch(part, offset=start * whole.shape[1], whole_size=whole.size), "parameter", piece=piece
    )


def whole(array, kind="parameter"):
    return Value(describe(array), sketch(array), kind)


def recording(*by_rank):
    size = len(by_rank)
    return Recording(processes=[Process([Start(1, r, r, size, {}, "gloo"), *own]) for r, own in enumerate(by_rank)])


@pytest.mark.parametrize("seed", range(8))
def test_pieces_make_the_whole_tensor_however_many_copies_each_has(seed):
    rng = np.random.default_rng(seed)
    tensor = rng.normal(size=(rng.integers(4, 40), 70)).astype(np.float32)
    cuts = list(itertools.pairwise([0, *sorted(rng.choice(range(1, len(tensor)), 2, replace=False)), len(tensor)]))
    held = [cuts[index] for index in rng.permutation([0, 1, 2, *rng.integers(3, size=3)])]
    layout = Layout([{"w": rows(tensor, *cut)} for cut in held])
    stored = {describe(tensor[start:end]): tensor[start:end] for start, end in cuts}
    assert sorted(layout.copies("w")) == sorted([r for r, own in enumerate(held) if own == cut] for cut in cuts)
    assert layout.covers("w")
    assert layout.whole()["w"] == pytest.approx(sketch(tensor), abs=1e-4)
    assert np.array_equal(layout.assemble("w", stored.get), tensor)


def test_a_missing_piece_does_not_cover_the_tensor():
    tensor = np.ones((6, 2))
    assert not Layout([{"w": rows(tensor, 0, 2)}, {"w": rows(tensor, 0, 2)}, {"w": rows(tensor, 4, 6)}]).covers("w")


def test_only_copies_of_one_place_can_drift_and_the_odd_rank_is_among_them():
    tensor = np.arange(12.0).reshape(6, 2)

    def drifts(last):
        pieces = [rows(tensor, 0, 3), rows(tensor, 3, 6)] * 2 + [rows(tensor, 0, 3), last]
        ranks = recording(*([State(1, "train", "Net", {"Net:w": piece})] for piece in pieces))
        return [drift.odd_ranks for drift in replicas.drifts(ranks, "train")]

    assert drifts(rows(tensor, 3, 6)) == []
    assert drifts(rows(tensor + 1, 3, 6)) == [(5,)]


@pytest.mark.parametrize("arrangement", ["ranks", "towers", "in turn"])
def test_ranks_and_towers_are_shards_alike(arrangement):
    def entering(number, tower=0):
        return Input(1, "x", describe(np.full(2, number)), None, True, tower)

    by_rank = {
        "ranks": [[entering(0), entering(1)], [entering(2), entering(3)]],
        "towers": [[entering(0), entering(2, tower=1), entering(1), entering(3, tower=1)]],
        "in turn": [[entering(number) for number in range(4)]],
    }[arrangement]
    (one,) = recording([entering(8), entering(9)]).ranks
    found = Shards(recording(*by_rank).ranks).side_by_side(Input, one)
    assert [[entry.blob for entry in (*shards, alone)] for shards, alone in found] == [
        [entering(number).blob for number in numbers] for numbers in ((0, 2, 8), (1, 3, 9))
    ]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_snapshot_begins_with_the_batch_that_its_step_trains_on(ahead):
    epoch = Epoch(1, Epoch.key_of(1, "train.py:9", 0), 0, 80, 8, True, ())
    fetches = [Fetch(max(1, number // 2 + 1), epoch.key, (str(number + ahead),), None) for number in range(-ahead, 10)]
    snapshot = Snapshot(recording([epoch, *fetches]).ranks, step=3)
    assert snapshot.open_pass("train.py:9") == epoch
    assert snapshot.open_pass("train.py:10") is None
    assert snapshot.samples(epoch, batches_per_step=2)[0][0].samples == ("4",)


def test_a_start_from_a_snapshot_is_faithful_only_with_the_same_loss_and_gradient():
    def run(loss, gradient):
        return recording([Backward(5, loss, None), Update(5, "", None, (), {"w": whole(gradient, "gradient")})])

    ones, nans = np.ones(9), np.full(9, np.nan)
    assert reproduction.is_faithful(run(1.0, ones), run(1.0, ones * (1 + 1e-7)), range(5, 6))
    assert reproduction.is_faithful(run(np.nan, nans), run(np.nan, nans), range(5, 6))
    for other in (run(1.1, ones), run(1.0, ones * 1.01), run(1.0, nans), recording([]), Recording()):
        assert not reproduction.is_faithful(other, run(1.0, ones), range(5, 6))


def test_a_rule_that_says_nothing_is_skipped_and_not_in_order():
    silent, passed = Outcome.of("a", "sharding", []), Outcome.of("b", "sharding", [Passed("sharding")])
    assert (silent.status.status, passed.status.status) == ("skipped", "passed")
    assert outcomes.in_order([passed]) == ("sharding",)
    assert outcomes.in_order([silent, passed]) == ()
    assert outcomes.not_checked([silent, passed]) == ("sharding (the rule for a did not conclude)",)


@pytest.mark.parametrize(("severity", "in_order"), [("error", ()), ("warning", ()), ("note", ("sharding",))])
def test_a_topic_is_not_in_order_if_another_rule_finds_a_fault_in_it(severity, in_order):
    found = [Outcome.of("a", "sharding", [Finding("a", "", severity)]), Outcome.of("b", "", [Passed("sharding")])]
    assert outcomes.in_order(found) == in_order


def test_topics_that_are_skipped_for_one_reason_share_an_entry():
    found = [Outcome.of(topic, topic, [Skipped(topic, "no step")]) for topic in ("weights", "rate", "weights")]
    assert outcomes.not_checked(found) == ("weights, rate (no step)",)


def test_later_changes_add_to_earlier_ones():
    assert Changes(one_by_one=True, nudge=1) | Changes(nudge=-1) == Changes(one_by_one=True, nudge=-1)
    assert Changes(trace_step=3, suspect="mm|0").only_observe
    assert not Changes(trace_step=3, reverse=True).only_observe


@pytest.mark.parametrize(
    ("name", "mixes_rows"), [("bmm", True), ("_log_softmax", True), ("index_select", True), ("digamma", False)]
)
def test_an_op_is_classed_by_whole_words(name, mixes_rows):
    op = Op(1, 1, "", name, None, "", Summary((), 0, 0, 0, 0, 0))
    assert op_kinds.is_a(op, op_kinds.MIXES_ROWS) == mixes_rows


def test_a_name_comes_apart_as_it_was_put_together():
    name = names.join(names.numbered("Net", 3), "body.0", "weight")
    model = names.model_of(name)
    assert (names.class_of(model), names.ordinal_of(model), names.path_of(name)) == ("Net", 3, "body.0.weight")
    assert (names.in_first_model(name), names.module_of(name)) == ("Net:body.0.weight", "Net#3:body.0")
