"""`pipe(...)`: the model's outputs for the chunks, joined."""

from __future__ import annotations

from typing import Any

import torch

from pipehelper.batch import Cut, first_device, join
from pipehelper.calls.doubts import warn_of_doubtful_rows
from pipehelper.calls.kinds import kind_of_call
from pipehelper.loss.weights import default_weights, has_count, revised_weights, scored_weights, share_count
from pipehelper.runtime import differentiable
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.step import Step


def call(engine: Engine, pieces: Cut) -> Any:
    """`pieces` are chunks of `(args, kwargs)`. The result goes to the device of the first input."""
    counted = has_count(pieces.chunks[0][1])

    def run(index: int, batch: Any) -> tuple[Any, None]:
        args, kwargs = batch
        if counted and weights[index]:
            share_count(kwargs, weights[index] / sum(weights))
        return engine.model(*args, **kwargs), None

    step = Step(engine, pieces, run, kind_of_call(None, pieces), has_loss=False)
    with step.closed_on_failure():
        weights = default_weights(pieces, step.facts.probe.loss)
        if step.learner.needs_probe:
            step.probe(next((chunk for chunk in step.chunks if weights[chunk.index]), step.chunks[0]))
            weights = revised_weights(pieces, step.facts.probe.loss, weights, counted)
        step.run(step.chunks)
        denominators = [chunk.observations.denominators for chunk in step.chunks]
        weights = scored_weights(pieces.chunks, step.facts.probe.loss, denominators) or weights
        return _joined_outputs(step, pieces, weights)


def _joined_outputs(step: Step, pieces: Cut, weights: list[float]) -> Any:
    engine = step.engine
    if torch.is_grad_enabled():
        outputs = differentiable.connect(step)
    else:
        outputs = [chunk.output for chunk in step.chunks]
        step.close()
    warn_of_doubtful_rows(engine, pieces, outputs[0])
    home = first_device(pieces.chunks[0])
    if home is not None and (engine.instrumentation.moves or home.type != "cpu"):
        outputs = engine.links.move_all(outputs, home)  # caches stay with their layers
    return join(outputs, pieces.rows, dim=pieces.dim, weights=weights, losses=step.facts.probe.loss.outputs)
