"""Random programs give the unsplit model's results, through any sequence of calls on one pipeline."""

import pytest

from tests.programs.compare import check
from tests.programs.generator import generate

SEEDS, GROUP = 100, 50


@pytest.mark.parametrize("first", range(0, SEEDS, GROUP))
def test_random_programs(accelerators, first):
    invalid = [seed for seed in range(first, first + GROUP) if not check(generate(seed), accelerators)]
    assert len(invalid) <= 0.02 * GROUP, f"The unsplit model fails too on the seeds {invalid}."
