"""Measure each part's work and memory by running one chunk on weights that hold no data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MEASURING = ContextVar("measuring", default=False)


def is_measuring() -> bool:
    """Whether this thread runs a model only to measure it. Gates then call straight through."""
    return _MEASURING.get()


@contextmanager
def measuring() -> Iterator[None]:
    """Make `is_measuring` true."""
    token = _MEASURING.set(True)
    try:
        yield
    finally:
        _MEASURING.reset(token)
