"""A job for several machines, on this one."""

import pytest
from scripts import script
from verdicts import assert_found, assert_sound

from samestep.probes.nodes import Nodes, fitted

LAUNCH = "torchrun --nnodes {} --nproc-per-node {} --node-rank 0 --master-addr 127.0.0.1 train.py"


@pytest.mark.parametrize(
    ("asked", "world_size", "expected"),
    [
        ((1, 64), None, (1, 64)),
        ((3, 2), None, (3, 2)),
        ((16, 8), None, (2, 4)),
        ((16, 1), None, (2, 1)),
        ((16, 8), 4, (2, 2)),
        ((16, 8), 3, (3, 1)),
        ((4, 8), 32, (4, 8)),
        ((4, 8), 1, (1, 1)),
    ],
)
def test_a_job_is_fitted_to_a_machine_for_eight(asked, world_size, expected):
    assert fitted(Nodes(*asked), world_size, room=8) == expected


def test_a_local_rank_is_not_a_global_one(check):
    loader = "sampler = DistributedSampler(dataset, rank=int(os.environ['LOCAL_RANK']))  # here\n"
    loader += "loader = DataLoader(dataset, 8, sampler=sampler)"
    assert_found(check(script(loader=loader), LAUNCH.format(2, 1)), "data-duplicated")


def test_a_large_job_is_scaled_down_and_each_node_sees_its_own(check):
    before = """
        names = "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        node, local, each = (int(os.environ[name]) for name in names)
        assert (node * each + local, torch.cuda.device_count()) == (rank, each) and each == min(2, world)
    """
    report = check(script(before=before), LAUNCH.format(16, 8), n=4)
    assert_sound(report)
    assert any("2 machines with 2 ranks each" in entry and "scaled down from 16" in entry for entry in report.altered)
