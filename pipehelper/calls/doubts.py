"""Warnings about outputs whose shapes do not say how to join them."""

from __future__ import annotations

from typing import Any

from pipehelper.batch import Cut, describe, tensors
from pipehelper.batch.shapes import rows_in_doubt
from pipehelper.runtime.engine import Engine


def warn_of_doubtful_rows(engine: Engine, pieces: Cut, output: Any) -> None:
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
