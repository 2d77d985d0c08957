"""What is said about the parts of a batch whose shapes leave open how to cut them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from pipehelper._warn import warn
from pipehelper.batch.lists import Lists, is_inside
from pipehelper.batch.rows import Source, name_of
from pipehelper.batch.shapes import rows_in_doubt
from pipehelper.batch.tree import Path

OnDoubt = Callable[[Hashable, str], None]
"""Takes a topic, which is the same whenever the same doubt arises, and the text of a warning."""


def warn_each_time(topic: Hashable, message: str) -> None:
    """What becomes of a doubt where no pipeline remembers that it has been voiced."""
    warn(message)


def report_second_dimension(
    batch: Any, found: Sequence[Source], main: Source, lists: set[Path], call: bool, on_doubt: OnDoubt
) -> None:
    if main.dim or not isinstance(main.value, Tensor):
        return
    square = (main.rows, main.rows)
    stacks = (s for s in found if isinstance(s.value, Tensor) and s.value.ndim > 2)
    if not any(s.value.shape[:2] == square and not is_inside(s.path, lists) for s in stacks):
        return  # This saves most batches another walk.
    if doubt := rows_in_doubt(batch, main.rows, [main.value]):
        name = name_of(doubt[0], call)
        on_doubt(
            ("dimension", name),
            f"{name} has shape {list(doubt[1].shape)}, so the batch's rows could be in its dimension 0 or 1. "
            "It is cut into chunks along 0. Say which with Along(..., 0) or Along(..., 1).",
        )


def report_lists(lists: Lists, per_row: set[Path], call: bool, on_doubt: OnDoubt) -> None:
    for path in dict.fromkeys(lists.in_doubt):
        name = name_of(path, call)
        if path in per_row:
            message = (
                f"{name} has an item for each row, and so has each list in it. Each chunk gets its rows of "
                "the outer list. Say which is meant by wrapping that, or each inner list, in PerRow(...)."
            )
        elif is_inside(path, lists.in_doubt):
            continue
        else:
            message = (
                f"{name} may have one item for each row, but its shapes do not show that, so each chunk gets "
                "all of its items, with their tensors cut or shared. Wrap it in PerRow(...) if each item "
                "belongs to one row, and otherwise in Along(..., 0)."
            )
        on_doubt(("list", name), message)


def report_callables(paths: Sequence[Path], call: bool, on_doubt: OnDoubt) -> None:
    for name in (name_of(path, call) for path in paths[:1]):
        on_doubt(
            ("callable", name),
            f"{name} is callable, so every chunk gets all of it, but it holds a tensor that may have rows. "
            "If so, pass one for each chunk with Chunks([...]). Otherwise wrap it in Whole(...).",
        )
