"""The fuzz targets still fit the code that they drive."""

import pytest

from tests.fuzz.targets import TARGETS, running


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_its_invariants_on_its_seeds_whole_and_cut_short(name):
    _, seeds = TARGETS[name]
    assert seeds
    with running(name) as run:
        for seed in seeds:
            for length in (len(seed), len(seed) - 1, len(seed) // 2, 0):
                run(seed[:length])
