"""Where a rank's values lie: against torch's own account of it, and against the whole tensor."""

import itertools
import random

import numpy as np
import pytest
from ranks import run_ranks

from samestep.analysis import shard_order
from samestep.analysis.layout import Layout
from samestep.recording import pieces, placement
from samestep.recording.events import Piece, Usage, Value
from samestep.recording.sketch import sketch
from samestep.recording.store import describe


def random_pieces(rng, whole):
    """A tensor dealt out along two axes in random orders, with some of those pieces cut again once flattened."""
    orders = [np.array_split(rng.sample(range(length), length), rng.randint(1, 3)) for length in whole[:2]]
    for rows, columns in itertools.product(*orders):
        by_axis = [rows, columns, *map(np.arange, whole[2:])]
        piece, shape = pieces.at_positions(whole, by_axis), tuple(map(len, by_axis))
        if rng.random() < 0.5:
            yield piece, shape
            continue
        size = int(np.prod(shape))
        for start, end in itertools.pairwise([0, rng.randrange(size), size]):
            yield Piece(whole, piece.start, piece.stretches, within=shape, offset=start), (end - start,)


@pytest.mark.parametrize("seed", range(20))
def test_the_pieces_of_a_tensor_give_it_back_and_their_sketches_add_up_to_its_own(seed, monkeypatch):
    monkeypatch.setattr(pieces, "VALUES_AT_ONCE", 500)
    rng = random.Random(seed)
    shape = (rng.randint(3, 90), rng.randint(3, 70), *[rng.randint(1, 9)] * rng.randint(0, 1))
    whole = np.random.RandomState(seed).randn(*shape).astype(np.float32)
    stored, by_rank = {}, []
    for piece, own_shape in random_pieces(rng, shape):
        array = pieces.take(piece, own_shape, whole)
        stored[describe(array)] = array
        by_rank.append(
            {"w": Value(describe(array), pieces.sketch_of(piece, array, "float32"), "parameter", piece=piece)}
        )
    layout = Layout(by_rank + by_rank[:1])  # a copy counts once
    assert layout.covers("w") and not Layout(by_rank[:-1]).covers("w")
    np.testing.assert_array_equal(layout.assemble("w", stored.get), whole)
    np.testing.assert_allclose(layout.whole()["w"], sketch(whole), atol=1e-4)


def test_a_placement_survives_the_plan():
    piece = pieces.at_positions((6, 2), [np.array([0, 1, 4]), np.arange(2)])
    places = [{"Stage:0.weight": placement.Place("Model:2.weight", piece), "Stage:spare": placement.Place("")}]
    assert placement.of_rank(placement.as_text(places), 0) == places[0]


def pieces_on_a_mesh():
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    from samestep.probes.torch import placing
    from samestep.probes.torch.tensors import own_part

    mesh, wrong = init_device_mesh("cpu", (2, 2)), []
    layouts = [*itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)]
    for shape, layout in itertools.product(
        [(8, 6), (7, 3), (1, 5)], [*layouts, (_StridedShard(0, split_factor=2), Shard(0))]
    ):
        whole = torch.arange(float(np.prod(shape))).view(shape)
        spread = distribute_tensor(whole, mesh, layout, src_data_rank=None)
        if not placing.can_be_placed(spread) or not np.array_equal(own_part(spread, whole.numpy()), spread.to_local()):
            wrong.append((shape, str(layout)))
    term = placing.piece_of(DTensor.from_local(torch.ones(2), mesh, [Shard(0), Partial("avg")]))
    return wrong, (term.start, term.term, term.share)


def test_a_dtensors_piece_is_where_torch_puts_it():
    assert run_ranks(4, pieces_on_a_mesh) == [([], ((start,), term, 0.5)) for start in (0, 2) for term in (0, 1)]


def usages(*uses):
    return [Usage(1, "w", 0, "made"), *(Usage(1, "w", 0, *use) for use in uses)]


@pytest.mark.parametrize(
    ("theirs", "alone", "first_rank", "assumed"),
    [
        ([("whole",)], [("whole",)], [0, 1, 2, 3, 4, 5], False),
        ([("stretch", 0, 2), ("stretch", 2, 4)], [("stretch", 0, 4), ("stretch", 4, 8)], [0, 1, 4, 5, 6, 7], False),
        ([("view", 0, 6, (5, 3, 1, 2))], [("view", 0, 12, (5, 3, 2, 2))], [0, 1, 4, 5, 8, 9], False),
        ([("view", 0, 6, (5, 1, 3, 2))], [("view", 0, 12, (5, 2, 3, 2))], [0, 1, 2, 3, 4, 5], False),
        ([("gathered",)], [("stretch", 0, 4)], [0, 1, 2, 3, 4, 5], True),
        ([("stretch", 0, 2)], [("whole",)], [0, 1, 2, 3, 4, 5], True),
        ([], [], [0, 1, 2, 3, 4, 5], True),
    ],
    ids=["unused cuts", "sections", "q, k and v first", "heads first", "gathered", "cut on one side", "no use"],
)
def test_the_order_of_a_fused_weight_follows_from_its_use(theirs, alone, first_rank, assumed):
    order = shard_order.by_usage([6, 6], 12, 0, [usages(*theirs)] * 2, usages(*alone))
    assert (order.positions[0].tolist(), order.is_assumed) == (first_rank, assumed)
    assert sorted(np.concatenate(order.positions)) == list(range(12))


def test_ranks_may_share_a_key_head():
    theirs, alone = usages(("stretch", 0, 2), ("stretch", 2, 2)), usages(("stretch", 0, 4), ("stretch", 4, 2))
    order = shard_order.by_usage([4, 4], 6, 0, [theirs] * 2, alone)
    assert [positions.tolist() for positions in order.positions] == [[0, 1, 4, 5], [2, 3, 4, 5]]
