"""Warnings that point at the user's line, however deep in the library they arise."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from types import CodeType

_PACKAGE = os.path.dirname(__file__) + os.sep


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and (is_ours(frame.f_code) or frame.f_code.co_filename == contextlib.__file__):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
