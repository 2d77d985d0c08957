"""All schedules give the unsplit model's gradients, whatever the model, placement and thread timing."""

import pytest

from tests.interleavings import run_cases


@pytest.mark.parametrize("first", range(0, 80, 40))
def test_random_cases(accelerators, first):
    run_cases(range(first, first + 40), accelerators)
