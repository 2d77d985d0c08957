"""`pipe(...)`: the model's outputs for the chunks, joined."""

from __future__ import annotations

from typing import Any

import torch

from pipehelper.batch import Cut, describe, first_device, join, tensors
from pipehelper.batch.shapes import rows_in_doubt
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
    _check_rows(engine, pieces, outputs[0])
    home = first_device(pieces.chunks[0])
    if home is not None and (engine.instrumentation.moves or home.type != "cpu"):
        outputs = engine.links.move_all(outputs, home)  # caches stay with their layers
    return join(outputs, pieces.rows, dim=pieces.dim, weights=weights, losses=step.facts.probe.loss.outputs)


def _check_rows(engine: Engine, pieces: Cut, output: Any) -> None:
    """Chunks of unequal rows show which dimension follows them. Equal ones may not."""
    if len(pieces.rows) < 2 or len(set(pieces.rows)) > 1 or pieces.dim:
        return
    if doubt := rows_in_doubt(output, pieces.rows[0], tensors(pieces.chunks[0])):
        name = describe(doubt[0], "output")
        engine.warnings.once(
            ("rows", name),
            f"Each chunk's {name} has shape {list(doubt[1].shape)}, so its rows could be in dimension 0 or "
            "1. It is joined along 0. If that is wrong, cut the batch into chunks of another size.",
        )
