"""`pipe(...)`: the model's outputs for the chunks, joined."""

from __future__ import annotations

from typing import Any

import torch

from pipehelper.batch import Cut, first_device, join
from pipehelper.calls.weighing import final_weights, first_weights, kind_of_call
from pipehelper.runtime import differentiable
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.step import Step

# Given this, a transformers head divides its sum by it. Some take a mean anyway.
_COUNT = "num_items_in_batch"


def call(engine: Engine, pieces: Cut) -> Any:
    """`pieces` are chunks of `(args, kwargs)`. The result goes to the device of the first input."""

    def run(chunk: Chunk, batch: Any) -> Any:
        args, kwargs = batch
        if kwargs.get(_COUNT) is not None and weights[chunk.index]:
            # With its share of the count, either kind of head returns what a weighted mean joins rightly.
            kwargs = {**kwargs, _COUNT: kwargs[_COUNT] * (weights[chunk.index] / sum(weights))}
        return engine.model(*args, **kwargs)

    step = Step(engine, pieces, run, kind_of_call(None, pieces), weighs=False)
    with step.closed_on_failure():
        weights = first_weights(step, pieces)
        if step.study.needs_scout:
            step.scout(next((chunk for chunk in step.chunks if weights[chunk.index]), step.chunks[0]))
            scoring = step.survey.scoring
            if scoring.means or scoring.opaque or pieces.chunks[0][1].get(_COUNT) is None:
                weights = final_weights(step, pieces, weights)
        step.run(step.chunks, backward=False)
    if torch.is_grad_enabled():
        outputs = differentiable.connect(step)
    else:
        outputs = [chunk.output for chunk in step.chunks]
        step.close()
    home = first_device(pieces.chunks[0])
    if home is not None and (engine.wiring.moves or home.type != "cpu"):
        outputs = engine.wiring.links.move_all(outputs, home)  # caches stay with their layers
    return join(outputs, pieces.rows, dim=pieces.dim, weights=weights)
