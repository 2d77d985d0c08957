import warnings

import pytest

from tests.support import SCHEDULES


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_false_alarms():
    """A warning that a test does not ask for fails it."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
