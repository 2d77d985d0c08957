"""`pipe(...)`: the model's outputs for the chunks, joined. Private."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch import Cut, join, leaves, map_tensors
from pipehelper.batch.weights import weigh
from pipehelper.runtime import differentiable
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.step import Step
from pipehelper.training import kind_of_call, label_count


def call(engine: Engine, pieces: Cut) -> Any:
    """`pieces` are chunks of `(args, kwargs)`. The result goes to the device of the first input."""
    home = next((leaf.device for leaf in leaves(pieces.chunks[0]) if isinstance(leaf, Tensor)), None)
    kwargs: Mapping[str, Any] = pieces.chunks[0][1]

    def run(_: Chunk, batch: Any) -> Any:
        return engine.model(*batch[0], **batch[1])

    step = Step(engine, pieces.chunks, run, kind_of_call(None, pieces), weighs=False)
    with step.closed_on_failure():
        if step.needs_scout:
            step.scout(step.chunks[0])
        count = label_count(step, pieces)
        weights = None if count is None or len(pieces.rows) == 1 else weigh(pieces.chunks, count)
        step.run(step.chunks, backward=False)
    if torch.is_grad_enabled():
        outputs = differentiable.connect(step)
    else:
        outputs = [chunk.output for chunk in step.chunks]
        step.close()
    if home is not None and (engine.wiring.moves or home.type != "cpu"):
        outputs = map_tensors(lambda tensor: engine.wiring.links.move(tensor, home), outputs)  # caches stay
    summed = kwargs.get("num_items_in_batch") is not None  # each chunk has divided by the whole count
    return join(outputs, pieces.rows, dim=pieces.dim, weights=weights, sum_losses=summed)
