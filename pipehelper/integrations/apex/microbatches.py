"""Cutting a batch by the process-wide micro-batch size."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pipehelper._numbers import whole_number
from pipehelper._warn import warn
from pipehelper.batch.cutting import Cutter
from pipehelper.batch.rows import sources
from pipehelper.integrations.apex.calculators import get_micro_batch_size, get_num_microbatches


def get_kth_microbatch(batch: Any, k: int) -> Any:
    """Rows `[k * b, (k + 1) * b)` of a batch, where `b` is `get_micro_batch_size()`.

    Args:
        batch: Anything that `Pipeline` can cut, also a bare tensor or a dict. A tuple comes back as a list.
        k: Counted from 0.

    Raises:
        ValueError: The batch has too few rows, or its tensors' rows disagree.
    """
    pieces, _ = _first(batch, whole_number("k", k, least=0) + 1)
    return pieces[k]


def microbatches_of_step(batch: Any) -> list[Any]:
    """The `get_num_microbatches()` pieces that one step runs."""
    pieces, surplus = _first(batch, get_num_microbatches())
    if surplus:
        warn(
            f"The last {surplus} rows of the batch are not used: a step takes {len(pieces)} micro-batches of "
            f"{get_micro_batch_size()}. Pass this replica's share of get_current_global_batch_size() rows."
        )
    return pieces


def _first(batch: Any, count: int) -> tuple[list[Any], int]:
    """The first `count` micro-batches, and the number of rows that are left."""
    size = get_micro_batch_size()
    # Without a tensor, as when forward_step_func fetches its own data, each gets the batch as it is.
    main = next((source for source in sources(batch) if isinstance(source.value, Tensor)), None)
    surplus = 0 if main is None else main.rows - count * size
    if main is not None and surplus < 0:
        raise ValueError(
            f"The batch has {main.rows} rows, but {count} micro-batches of {size} need {count * size}. "
            "Drop an epoch's short last batch, or reconfigure the calculator for it."
        )
    pieces = Cutter([size] * count + [surplus] * bool(surplus), main, independent=True).cut(batch)[:count]
    return [list(piece) if type(piece) is tuple else piece for piece in pieces], surplus
