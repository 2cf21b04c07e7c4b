import errno

import pytest

from rdmad.diagnosis.blame import blame
from rdmad.diagnosis.causes.cause import Way
from tests.simulation.fleet import DOUBTFUL_FAULTS, Run, outcomes


def count(found, outcome):
    return sum(runs for (each, _), runs in found.items() if each.startswith(outcome))


def test_the_culprit_among_64_nodes_is_named_and_never_a_wrong_one():
    found = outcomes(range(100))
    assert count(found, "right") >= 95 and not count(found, "wrong"), found


@pytest.mark.parametrize(
    "options", [{"timeouts": (14,)}, {"faults": DOUBTFUL_FAULTS}], ids=["fast retries", "doubtful"]
)
def test_nor_is_a_wrong_one_named_where_the_order_is_in_doubt(options):
    assert not count(found := outcomes(range(80), count=16, **options), "wrong"), found


def test_a_librarys_try_just_before_the_fault_does_not_get_its_node_blamed():
    for seed in range(24):
        run = Run(seed, count=16)
        run.seen[(run.culprit + 5) % 16].append((2, {"call": "ibv_reg_mr", "errno": errno.EFAULT}, Way(), None))
        assert blame(run.answers()).culprit in (None, f"n{run.culprit}"), seed
