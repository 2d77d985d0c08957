"""Argument types that the commands share. Any text gives a value or an `ArgumentTypeError`."""

from __future__ import annotations

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

Value = TypeVar("Value")


def index(text: str) -> int:
    """Parse a whole number of at least 0."""
    return _whole(text, 0)


def count(text: str) -> int:
    """Parse a whole number of at least 1."""
    return _whole(text, 1)


def count_up_to(most: int) -> Callable[[str], int]:
    """A parser of whole numbers from 1 to `most`."""
    return partial(_whole, least=1, most=most)


def positive(text: str) -> float:
    """Parse a number above 0, of a size that a rate may have."""
    if not isinstance(value := amounts(text), float) or not 1e-9 <= value <= 1e9:
        raise ArgumentTypeError(f"must be a positive number from 1e-9 to 1e9, not {_quote(text)}")
    return value


def each(parse: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    """A parser of several such values, with commas between them."""

    def parse_all(text: str) -> list[Value]:
        try:
            return [parse(word.strip()) for word in text.split(",")]
        except ValueError as error:  # argparse would hide the message
            raise ArgumentTypeError(str(error)) from None

    return parse_all


def device_list(text: str) -> tuple[torch.device, ...]:
    """Parse device names or accelerator indexes, with commas between them."""
    from pipehelper.placement import resolve_devices  # the other types need no torch

    words = [word.strip() for word in text.split(",")]
    try:
        return resolve_devices(int(word) if word.isdecimal() else word for word in words)
    except ValueError as error:
        raise ArgumentTypeError(str(error).replace("['cpu', 'cpu']", "cpu,cpu")) from None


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


def _whole(text: str, least: int, most: int = 2**63 - 1) -> int:
    try:
        value = int(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a whole number, not {_quote(text)}") from None
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ArgumentTypeError(f"must be {bound}, not {_quote(text)}")
    return value


def _quote(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:37]}...")
