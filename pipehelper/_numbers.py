"""The one check of an argument that must be a whole number."""

from __future__ import annotations

import math
import operator


class NotWhole(TypeError, ValueError):
    """A wrong type, which callers that catch `ValueError` for any bad argument should get too."""


def whole_number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> int:
    """Return the argument `name` as an int, or say why it is not a fit one."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise NotWhole(f"{name} must be a whole number, not {value!r}.")
    if not least <= number <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {number}.")
    return number
