"""The passes of a loop over whole batches, as the chunks of one step.

Nothing is cut or weighed, so the result is the loop's whatever the batches hold and the loss does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pipehelper.batch import Cut, cut
from pipehelper.calls.kinds import kind_of_call
from pipehelper.calls.training import check_differentiable, read_loss
from pipehelper.runtime.chunk import Call, Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.state.carried import CarriedState
from pipehelper.runtime.step import Step


class Pass(NamedTuple):
    """`function(model, batch)`."""

    function: Callable[[Any, Any], Any]
    batch: Any


def train(engine: Engine, passes: Sequence[Pass], factors: Sequence[Tensor]) -> list[Tensor]:
    """Add the gradient of each pass's loss, times its factor. Returns the losses."""

    def call(index: int, batch: Any) -> tuple[Tensor, Tensor]:
        loss, _ = read_loss(passes[index].function(engine.model, batch))
        check_differentiable(loss)
        return loss.detach(), loss

    def seeds(chunk: Chunk) -> list[Tensor]:
        loss = chunk.roots[0]
        return [engine.links.move(factors[chunk.index], loss.device).to(loss.dtype).reshape(loss.shape)]

    try:
        return _run(engine, passes, call, seeds)
    except CarriedState:  # the step has said so, and has added no gradient
        return [train(engine, [each], [factor])[0] for each, factor in zip(passes, factors, strict=True)]


def evaluate(engine: Engine, passes: Sequence[Pass]) -> list[Any]:
    """What each pass returns. It must be called without gradients."""

    def call(index: int, batch: Any) -> tuple[Any, None]:
        return passes[index].function(engine.model, batch), None

    try:
        return _run(engine, passes, call, None)
    except CarriedState:
        return [evaluate(engine, [each])[0] for each in passes]


def _run(
    engine: Engine, passes: Sequence[Pass], call: Call, seeds: Callable[[Chunk], list[Tensor]] | None
) -> list[Any]:
    main_input = getattr(engine.model, "main_input_name", None)
    wholes = [cut(each.batch, 1, main_input=main_input) for each in passes]
    pieces = Cut([whole.chunks[0] for whole in wholes], [whole.rows[0] for whole in wholes], wholes[0].dim)
    kind = "loop", kind_of_call(passes[0].function, pieces)
    step = Step(engine, pieces, call, kind, has_loss=seeds is not None, is_loop=True)
    with step.closed_on_failure():
        if step.learner.needs_probe:
            step.probe(step.chunks[0])
        step.run(step.chunks, seeds)
        step.send_gradients_upstream()
        outputs = [chunk.output for chunk in step.chunks]
    step.close()
    return outputs
