"""Argument types that the commands share. Any text gives a value or an `ArgumentTypeError`."""

from __future__ import annotations

import math
from argparse import ArgumentTypeError


def index(text: str) -> int:
    """Parse a whole number of at least 0."""
    return _whole(text, 0)


def count(text: str) -> int:
    """Parse a whole number of at least 1."""
    return _whole(text, 1)


def indices(text: str) -> tuple[int, ...]:
    """Parse whole numbers of at least 0, with commas between them."""
    return tuple(map(index, text.split(",")))


def amounts(text: str) -> float | tuple[float, ...]:
    """Parse one finite number of at least 0, or several with commas between them."""
    try:
        values = tuple(float(word) for word in text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"expected a number, or a list such as 1,1,2.5, not {_quote(text)}") from None
    if not all(0 <= value < math.inf for value in values):
        raise ArgumentTypeError(f"cannot be negative, infinite or NaN, as in {_quote(text)}")
    return values if len(values) > 1 else values[0]


def _whole(text: str, least: int) -> int:
    try:
        value = int(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a whole number, not {_quote(text)}") from None
    if not least <= value < 2**63:
        raise ArgumentTypeError(f"must be at least {least} and below 2**63, not {_quote(text)}")
    return value


def _quote(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")
