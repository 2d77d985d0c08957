"""Byte counts as people write them."""

from __future__ import annotations

import re
from numbers import Real

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:B|([{_PREFIXES}])(?:(I)B?|B))?", re.ASCII)


def parse_size(size: object) -> int:
    """Read a number of bytes, or text such as `24GiB` (powers of 1024) or `80 GB` (powers of 1000)."""
    amount = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().upper())):
        number, prefix, binary = match.groups()
        amount = float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    elif isinstance(size, Real) and not isinstance(size, bool):
        amount = size  # type: ignore[assignment]
    if not 1 <= amount < 2**63:
        raise ValueError(
            f"memory must be a positive number of bytes or a size such as '24GiB', not {size!r}."
        )
    return int(amount)


def format_size(size: float) -> str:
    """Write bytes in the largest binary unit that leaves at least 1."""
    unit = "B"
    for prefix in _PREFIXES:
        if size < 1024:
            break
        size, unit = size / 1024, f"{prefix}iB"
    return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
