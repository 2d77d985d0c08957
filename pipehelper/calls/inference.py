"""`pipe(...)`: the model's outputs for the chunks, joined."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from pipehelper.batch import Cut, first_device, join
from pipehelper.calls.doubts import warn_of_doubtful_rows
from pipehelper.calls.kinds import kind_of_call
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import default_weights, has_count, revised_weights, scored_weights, share_count
from pipehelper.runtime import differentiable
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.step import Step


def call(engine: Engine, pieces: Cut, function: Callable[..., Any] | None = None) -> Any:
    """`pieces` are chunks of `(args, kwargs)`, for the model or for a `function` that calls it."""
    counted = has_count(pieces.chunks[0][1])

    def run(index: int, batch: Any) -> tuple[Any, None]:
        args, kwargs = batch
        if counted and weights[index]:
            share_count(kwargs, weights[index] / sum(weights))
        return (function or engine.model)(*args, **kwargs), None

    step = Step(
        engine,
        pieces,
        run,
        kind_of_call(function, pieces),
        has_loss=False,
        home=first_device(pieces.chunks[0]),
    )
    with step.closed_on_failure():
        weights = default_weights(pieces, step.facts.probe.loss)
        if step.learner.needs_probe:
            step.probe(step.chunks[pieces.fullest(weights)])
            weights = revised_weights(pieces, step.facts.probe.loss, weights, counted)
        step.run(step.chunks)
        denominators = [chunk.observations.denominators for chunk in step.chunks]
        weights = scored_weights(pieces.chunks, step.facts.probe.loss, denominators) or weights
        outputs = take_outputs(step)
        warn_of_doubtful_rows(engine, pieces, outputs[0])
        outputs = send_home(engine, outputs, pieces.chunks[0])
        losses, on_doubt = step.facts.probe.loss.outputs, engine.warnings.once
        return join(
            outputs,
            pieces.rows,
            dim=pieces.dim,
            weights=weights,
            losses=losses,
            batch=pieces,
            on_doubt=on_doubt,
        )


def outputs_of_chunks(
    engine: Engine,
    pieces: Cut,
    function: Callable[[int, Any], Any],
    kind: Hashable,
    home: torch.device | None = None,
) -> tuple[list[Any], LossInfo]:
    """`function(index, chunk)` for each chunk, not joined, and what a loss among them was seen to score."""
    step = Step(
        engine, pieces, lambda index, batch: (function(index, batch), None), kind, has_loss=False, home=home
    )
    with step.closed_on_failure():
        if step.learner.needs_probe:
            step.probe(step.chunks[pieces.fullest()])
        step.run(step.chunks)
        return take_outputs(step), step.facts.probe.loss


def send_home(engine: Engine, outputs: Any, inputs: Any) -> Any:
    """`outputs` on the device of the first input. Caches stay with their layers."""
    home = first_device(inputs)
    if home is not None and (engine.instrumentation.moves or home.type != "cpu"):
        return engine.links.move_all(outputs, home)
    return outputs


def take_outputs(step: Step) -> list[Any]:
    """Those of each chunk, once the forward passes have run. It takes over the step."""
    if torch.is_grad_enabled():
        return differentiable.connect(step)
    for chunk in step.chunks:
        chunk.await_output()
    outputs = [chunk.output for chunk in step.chunks]
    step.close()
    return outputs
