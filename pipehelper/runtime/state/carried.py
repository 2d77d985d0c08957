"""State that passes the rows of one call on to the next, as a cache of activations does."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


class CarriedState(Exception):
    """A step was given up and has left no trace, because its chunks would use each other's rows.

    Whoever began the step must run its batch uncut.
    """


def holds_rows(value: Any, rows: int) -> bool:
    """Whether it has the shape of that many rows, also where heads or frames are folded into them.

    A recurrent state has them second. A vector is taken for a statistic, whatever its length.
    """
    if not _is_matrix(value):
        return False
    return rows in value.shape[:2] or (value.dim() > 2 and len(value) > 0 and len(value) % rows == 0)


def has_rows_first(value: Any, rows: int) -> bool:
    """Whether it can be joined with those of other chunks."""
    return _is_matrix(value) and len(value) == rows and not value.requires_grad


def _is_matrix(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not isinstance(value, nn.Parameter)
        and not value.is_nested
        and value.dim() > 1
    )
