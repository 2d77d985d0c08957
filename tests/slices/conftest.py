from tests.integrations.conftest import arguments  # noqa: F401
