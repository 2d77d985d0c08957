"""How the losses of chunks add up to the loss that `Trainer` would compute on the whole batch. Private.

`Trainer` hands `num_items_in_batch` to every model that takes `**kwargs`, and to every custom loss. Many of
them ignore it, and a wrong guess would scale the gradient by the number of chunks. So the loss is asked.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pipehelper.batch import cut

_close = partial(math.isclose, rel_tol=0.03)  # wide enough for bfloat16


class Reduction(enum.Enum):
    COUNTED = enum.auto()  # a sum divided by `num_items_in_batch`
    MEAN = enum.auto()
    SUM = enum.auto()
    COUPLED = enum.auto()  # rows are compared with each other, as in a contrastive loss


def find_reduction(
    loss_of: Callable[[Any, float], float], batch: Any, rows: int, main_input: str | None
) -> Reduction | None:
    """Compare the loss of a pair of rows with that of each. None if no pair of this batch tells.

    `loss_of(rows, times)` evaluates some rows, with `num_items_in_batch` multiplied by `times`.
    """
    for pair in cut(batch, rows // 2, main_input=main_input).chunks:
        together = loss_of(pair, 1)
        if not together or not math.isfinite(together):  # nothing is scored in these rows
            continue
        # The count is made tiny, so that its term outweighs any other, such as an auxiliary loss.
        if not _close(loss_of(pair, 1e-3), together):
            return Reduction.COUNTED
        apart = [loss_of(row, 1) for row in cut(pair, 2, main_input=main_input).chunks]
        if not all(map(math.isfinite, apart)):
            continue
        is_sum = _close(sum(apart), together)
        is_mean = min(apart) <= together <= max(apart) or any(_close(loss, together) for loss in apart)
        if not (is_sum and is_mean):
            return Reduction.SUM if is_sum else Reduction.MEAN if is_mean else Reduction.COUPLED
    return None
