"""How many chunks a pipeline cuts a batch into."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from pipehelper.placement import default_chunks, most_chunks
from pipehelper.runtime.engine import Engine


def chunk_count(engine: Engine, as_if_large: bool = False) -> int | Callable[[Tensor], int]:
    """The `chunks` argument of `cut`. `as_if_large` gives a small batch the chunks of a large one."""
    plan = engine.plan
    busy = list({stage.worker: stage.device for stage in plan.stages}.values())

    def by_default(main: Tensor) -> int:
        return most_chunks(busy) if as_if_large else default_chunks(main, busy, plan.layer_parameters)

    return plan.chunks or by_default
