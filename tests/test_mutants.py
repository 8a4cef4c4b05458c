import oracle
import pytest
from blind import blind
from mutants import mutant

pytestmark = pytest.mark.forks


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("seed", range(1004, 1006))
def test_a_random_script_gets_its_planted_cause_or_none(check, seed, faulty):
    planted = mutant(seed, faulty)
    report = check(planted.text, n=planted.num_ranks)
    assert report.verdict == ("different" if faulty else "same"), report.reason + report.script_output
    assert [finding.cause for finding in report.errors[:1]] == [planted.cause] * faulty


@pytest.mark.parametrize("seed", [0, 7, 9, 1004, 1005])
def test_plain_runs_of_a_correct_script_end_with_the_same_weights_on_its_ranks_and_on_one(seed):
    assert oracle.distance_from_one_rank(mutant(seed, faulty=False)) < oracle.ROUNDING


@pytest.mark.parametrize("seed", [4, 5, 6, 7, 1005])
def test_plain_runs_of_a_faulty_script_end_with_other_weights(seed):
    planted = mutant(seed, faulty=True)
    assert planted.cause not in oracle.NOT_IN_WEIGHTS
    assert oracle.distance_from_one_rank(planted) > oracle.ROUNDING


@pytest.mark.parametrize("seed", range(2001, 2005))
def test_a_blind_edit_gets_the_verdict_that_plain_runs_show(check, seed):
    edited = blind(seed)
    differing = oracle.what_differs(edited)
    report = check(edited.text, n=edited.num_ranks)
    expected = {"different"} if differing else {"same"}
    if differing == oracle.DOES_NOT_FINISH:
        expected.add("inconclusive")  # as for any script that crashes
    assert differing is not None
    assert report.verdict in expected, f"{edited.edit} {differing} {report.reason}"
