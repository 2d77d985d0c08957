"""`pipe(...)`: the model's outputs for the chunks, joined."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch

from pipehelper.batch import Cut, describe, first_device, join, named_leaves, tensors
from pipehelper.batch.shapes import rows_in_doubt
from pipehelper.batch.weights import weigh
from pipehelper.calls.weighing import final_weights, first_weights, has_count, kind_of_call, share_count
from pipehelper.runtime import differentiable
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.step import Step


def call(engine: Engine, pieces: Cut) -> Any:
    """`pieces` are chunks of `(args, kwargs)`. The result goes to the device of the first input."""
    counted = has_count(pieces.chunks[0][1])

    def run(chunk: Chunk, batch: Any) -> Any:
        args, kwargs = batch
        if counted and weights[chunk.index]:
            share_count(kwargs, weights[chunk.index] / sum(weights))
        output = engine.model(*args, **kwargs)
        if (scout := chunk.passage.scout) is not None:
            scout.targets.saw_outputs(named_leaves(output))
        return output

    step = Step(engine, pieces, run, kind_of_call(None, pieces), weighs=False)
    with step.closed_on_failure():
        weights = first_weights(step, pieces)
        if step.study.needs_scout:
            step.scout(next((chunk for chunk in step.chunks if weights[chunk.index]), step.chunks[0]))
            weights = final_weights(step, pieces, weights, counted)
        step.run(step.chunks, backward=False)
        weights = _scored(step) or weights
    if torch.is_grad_enabled():
        outputs = differentiable.connect(step)
    else:
        outputs = [chunk.output for chunk in step.chunks]
        step.close()
    _check_rows(engine, pieces, outputs[0])
    home = first_device(pieces.chunks[0])
    if home is not None and (engine.wiring.moves or home.type != "cpu"):
        outputs = engine.wiring.links.move_all(outputs, home)  # caches stay with their layers
    return join(outputs, pieces.rows, dim=pieces.dim, weights=weights, losses=step.survey.scoring.outputs)


def _scored(step: Step) -> list[float] | None:
    """What a model's one cross-entropy was a mean over, where `labels` do not tell."""
    scoring, chunks = step.survey.scoring, step.chunks
    if len(chunks) == 1:
        return None
    if scoring.opaque:
        counts = [chunk.passage.denominators or [] for chunk in chunks]
        return weigh(counts, itemgetter(0)) if all(len(each) == 1 for each in counts) else None
    if scoring.labels is None and len(scoring.means) == 1:
        return weigh([chunk.batch for chunk in chunks], scoring.means[0])
    return None


def _check_rows(engine: Engine, pieces: Cut, output: Any) -> None:
    """Chunks of unequal rows show which dimension follows them. Equal ones may not."""
    if len(pieces.rows) < 2 or len(set(pieces.rows)) > 1 or pieces.dim:
        return
    if doubt := rows_in_doubt(output, pieces.rows[0], tensors(pieces.chunks[0])):
        name = describe(doubt[0], "output")
        engine.notices.once(
            ("rows", name),
            f"Each chunk's {name} has shape {list(doubt[1].shape)}, so its rows could be in dimension 0 or "
            "1. It is joined along 0. If that is wrong, cut the batch into chunks of another size.",
        )
