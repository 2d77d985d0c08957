"""Import an optional dependency, or say how to get it."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import `module`, which the extra of the same name installs unless another is given.

    Raises:
        ModuleNotFoundError: It is not installed.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # it is there, but broken: its own message says more
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. In a clone of pipehelper, run: "
            f'pip install ".[{extra or module}]"',
            name=module,
        ) from None
