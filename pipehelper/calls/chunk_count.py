"""How many chunks a pipeline cuts a batch into.

The default goes by the work that a layer gets. That is guessed from the batch and the weights, and the first
call shows whether the guess needs a correction.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from pipehelper.batch import Cut
from pipehelper.batch.rows import Source, sources
from pipehelper.placement import default_chunks, most_chunks
from pipehelper.runtime.context import thread
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.probe.uncut import note_call
from pipehelper.runtime.probe.workload import Guess, WorkMeter

T = TypeVar("T")


def chunk_count(
    engine: Engine, batch: Any = None, module: nn.Module | None = None, *, as_if_large: bool = False
) -> int | Callable[[Tensor], int]:
    """The `chunks` argument of `cut`.

    Args:
        engine: The pipeline's.
        batch: What is to be cut. Without it, only the tensor that defines the rows is looked at.
        module: What is called with it, if that is a part of the model.
        as_if_large: Gives a small batch the chunks of a large one.
    """
    engine.facts.workloads.guess = None

    def by_default(main: Tensor) -> int:
        spread, workloads = engine.spread(module), engine.facts.workloads
        # A lone device has nothing to overlap. But one that streams has little room for activations.
        workers = spread.workers * (2 if engine.plan.streamed and len(spread.workers) == 1 else 1)
        if as_if_large:
            return most_chunks(workers)
        found = [source for source in sources(batch) if isinstance(source.value, Tensor)]
        structure = " ".join([spread.name, *sorted(set(map(_describe, found)))])
        work = spread.tokens.count([main, *(source.value for source in found)]) * spread.layer_parameters
        chunks = default_chunks(work * workloads.corrections.get(structure, 1), workers)
        workloads.guess = Guess(structure, work, chunks)
        return chunks

    return engine.plan.chunks or by_default


def as_one_chunk(engine: Engine, function: Callable[[Any], T], pieces: Cut) -> Callable[[Any], T]:
    """`function`, for a `whole.run` that cuts nothing. It is then noted and measured as a `Step` would be."""
    workloads = engine.facts.workloads
    guess = workloads.take_guess()
    note_call(engine.plan, engine.warnings, pieces, guess)
    if guess is None or not workloads.is_untested(guess):
        return function

    def measured(batch: Any) -> T:
        assert thread.context is not None
        thread.context.add_hook(meter := WorkMeter())
        result = function(batch)
        workloads.test(guess, meter.layer_work)
        return result

    return measured


def _describe(source: Source) -> str:
    """Indexes are left out, since a list may have as many tensors as the batch has rows."""
    keys = ".".join(key for key in source.path if isinstance(key, str))
    return f"{keys}:{source.value.dim()}:{source.value.dtype}"
