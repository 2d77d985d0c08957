from tests.training.conftest import _no_false_alarms  # noqa: F401
