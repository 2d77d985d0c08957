"""The passes of a loop over whole batches, as the chunks of one step.

Nothing is cut or weighed, so the result is the loop's whatever the batches hold and the loss does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from pipehelper.batch import Cut, cut, named_leaves
from pipehelper.calls.kinds import kind_of_call
from pipehelper.calls.training import check_differentiable, read_loss
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.state.carried import CarriedState
from pipehelper.runtime.state.subject import Shared
from pipehelper.runtime.step import Step


class Pass(NamedTuple):
    """`function(model, batch)`."""

    function: Callable[[Any, Any], Any]
    batch: Any


def train(engine: Engine, passes: Sequence[Pass], factors: Sequence[Tensor], shared: Shared) -> list[Tensor]:
    """Add the gradient of each pass's loss, times its factor. Returns the losses."""
    return _run(engine, passes, factors, shared)


def evaluate(engine: Engine, passes: Sequence[Pass], shared: Shared) -> list[Any]:
    """What each pass returns. It must be called without gradients."""
    return _run(engine, passes, (), shared)


def _run(engine: Engine, passes: Sequence[Pass], factors: Sequence[Tensor], shared: Shared) -> list[Any]:
    def call(index: int, batch: Any) -> tuple[Any, Tensor | None]:
        output = passes[index].function(engine.model, batch)
        if not factors:
            return output, None
        check_differentiable(loss := read_loss(output)[0])
        return loss.detach(), loss

    def seeds(chunk: Chunk) -> list[Tensor]:
        loss = chunk.roots[0]
        return [engine.links.move(factors[chunk.index], loss.device).to(loss.dtype).reshape(loss.shape)]

    def in_parts(*starts: int) -> list[Any]:
        parts = [slice(*bounds) for bounds in pairwise([*starts, len(passes)])]
        return [output for part in parts for output in _run(engine, passes[part], factors[part], shared)]

    engine.facts.workloads.take_guess()  # it was about cutting one batch, which this step cannot test
    pieces = _as_chunks(engine, passes)
    kind = "loop", kind_of_call(passes[0].function, pieces)
    try:
        step = Step(engine, pieces, call, kind, has_loss=bool(factors), loop=shared)
        with step.closed_on_failure():
            # The probe learns most from a batch with all the inputs, which must not pass those before it.
            if not (fullest := step.learner.needs_probe and pieces.fullest()):
                if step.learner.needs_probe:
                    step.probe(step.chunks[0])
                step.run(step.chunks, seeds if factors else None)
                step.send_gradients_upstream()
            outputs = [chunk.output for chunk in step.chunks]
    except CarriedState:  # the step has said so, and has added no gradient
        return in_parts(*range(len(passes)))
    step.close()
    return in_parts(0, fullest) if fullest else outputs


def _as_chunks(engine: Engine, passes: Sequence[Pass]) -> Cut:
    main_input = getattr(engine.model, "main_input_name", None)
    wholes = [cut(each.batch, 1, main_input=main_input) for each in passes]
    chunks, rows = [whole.chunks[0] for whole in wholes], [whole.rows[0] for whole in wholes]
    # Some batches may lack an input, such as images. Items of lists are left out, as those go by the rows.
    named = ({path for path, x in named_leaves(chunk) if isinstance(x, Tensor)} for chunk in chunks)
    paths = [{path for path in each if not any(type(key) is int for key in path)} for each in named]
    optional = set.union(*paths) - set.intersection(*paths)
    ragged = {path: [int(path in each) for each in paths] for path in optional}
    return Cut(chunks, rows, wholes[0].dim, ragged=ragged)
