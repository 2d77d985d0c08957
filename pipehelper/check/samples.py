"""Choosing the rows on which to compare: few enough to fit, and unlike enough to show their weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipehelper.batch import Cut
from pipehelper.check.layouts import MarkedBatch
from pipehelper.check.noise import Rows
from pipehelper.loss.candidates import Counts, Weighting

_USUAL_ROWS = 8
_MOST_SPLITS = 16


@dataclass(frozen=True)
class Sample:
    """Some adjacent rows of a batch, from row `start` on: `whole`, and in two `pieces`."""

    start: int
    whole: Any
    pieces: Cut

    def rows_of(self, piece: int) -> Rows:
        return Rows.of_chunk(piece, self.pieces.rows)


def sizes(batch: MarkedBatch) -> Iterator[int]:
    """The numbers of rows to try until one fits. A pipeline has room for about two chunks."""
    size = min(batch.rows, max(_USUAL_ROWS, 2 * max(batch.pieces.rows)))
    while size >= 2:
        yield size
        size = 2 if size == 3 else size // 2


def choose(
    batch: MarkedBatch, size: int, counts: Counts, weightings: Sequence[Weighting], is_first: bool
) -> Sample:
    """The sample of `size` rows that best tells `weightings` apart. A first one must test the cut too."""

    # The pieces should be like the chunks in having images, say. Joining their outputs is learnt from two.
    wanted = {
        path: 1 if 0 in lengths and not batch.is_call else 2 for path, lengths in batch.pieces.ragged.items()
    }

    def merit(choice: tuple[int, int]) -> tuple[int, int, int, float]:
        start, first = choice
        filled = {path: counts.filled(path, [start, start + first, start + size]) for path in wanted}
        found = (counts.between(each, [start, start + first, start + size]) for each in weightings)
        weights = [each for each in found if each is not None and sum(each) > 0]
        shares = [each[0] / sum(each) for each in weights]
        # A piece with nothing to score shows nothing of how the loss behaves in a chunk.
        scoring = sum(min(each) > 0 for each in weights) if is_first else 0
        return (
            scoring,
            sum(bool(filled[path]) + (filled[path] == wanted[path]) for path in wanted) if is_first else 0,
            len({round(share, 6) for share in shares}),
            max(shares, default=0) - min(shares, default=0),
        )

    starts = [*range(0, batch.rows - size, max(1, size // 2)), batch.rows - size]
    splits = _splits(size, least=min(2, *batch.pieces.rows)) if is_first else range(1, size)
    start, first = max(((start, first) for start in starts for first in splits), key=merit)
    return Sample(start, batch.part(start, [size]).chunks[0], batch.part(start, [first, size - first]))


def _splits(size: int, least: int) -> list[int]:
    """The rows that the first piece may have, the most telling first.

    An odd piece breaks up pairs. Code may squeeze away a single row, so a piece has one if a real chunk does,
    and otherwise only if there is no other way.
    """
    odd = [first for first in range(2, size - 1) if first % 2 or size % 2]
    if least == 1 or not odd:
        return [1, size - 1]
    return sorted(odd, key=lambda first: abs(first - size / 3))[:_MOST_SPLITS]
