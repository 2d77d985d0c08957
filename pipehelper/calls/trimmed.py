"""A call or a step whose chunks are groups of rows of like length, each without its common padding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch import Cut, describe, tensors
from pipehelper.batch.joining import Joiner
from pipehelper.batch.tree import Path
from pipehelper.calls import inference
from pipehelper.calls.training import AroundChunk, ComputeLoss, PreparedStep, Scaling, StepRecord
from pipehelper.loss.weights import Weights
from pipehelper.runtime.context import thread
from pipehelper.runtime.engine import Engine
from pipehelper.slices.head import HeadInPieces
from pipehelper.slices.method import Method
from pipehelper.slices.tokens import CannotSlice, Tokens
from pipehelper.slices.trimming import group_rows


@dataclass(frozen=True, kw_only=True)
class TrimmedStep(PreparedStep):
    """A step with the model's own loss. If it has a `head`, that runs in pieces."""

    head: nn.Linear | None

    def run(
        self, engine: Engine, compute_loss: ComputeLoss, scaling: Scaling, around: AroundChunk = nullcontext
    ) -> StepRecord:
        loss = compute_loss if self.head is None else partial(loss_in_pieces, self.head, compute_loss)
        return super().run(engine, loss, scaling, around)


def loss_in_pieces(head: nn.Linear, loss: Callable[..., Any], *args: Any) -> Any:
    assert thread.context is not None
    thread.context.add_hook(HeadInPieces(head))
    return loss(*args)


@dataclass(frozen=True)
class TrimmedCall:
    """`function(**kwargs)`, whose outputs are losses, or zero for padding. Calls of one `kind` are alike."""

    function: Callable[..., Any]
    kind: Hashable
    method: Method

    def outputs(self, engine: Engine, tokens: Tokens, lengths: Sequence[int], most: int) -> Any:
        """Those of the whole call, in at most so many chunks. Each row needs its first `lengths` tokens."""
        groups, scored = group_rows(lengths, most), tokens.scored(self.method.shifts)
        assert scored is not None
        chunks = [tokens.with_rows(rows).between(0, lengths[rows[0]], 0, shifts=False) for rows in groups]
        pieces = Cut(chunks, list(map(len, groups)), 0)
        engine.facts.workloads.take_guess()  # it was about the padded rows, so this step cannot test it
        outputs, _ = inference.outputs_of_chunks(
            engine, pieces, lambda _, kwargs: self.function(**kwargs), (self.kind, "trimmed")
        )
        weights = self.method.weights([float(scored[rows].sum()) for rows in groups])
        joiner = _PaddingJoiner(groups, [tokens.length - lengths[rows[0]] for rows in groups], weights)
        return joiner.join(inference.send_home(engine, outputs, tokens.main))


def ends_in_zeros(output: Any, columns: Sequence[int]) -> bool:
    """Whether each row of all but its losses ends in so many. A head that is all zeros shows nothing."""
    return all(
        x.dim() > 1
        and len(x) == len(columns)
        and not any(row[len(row) - count :].any() for row, count in zip(x, columns, strict=True))
        and (bool(x.any()) or not x.is_floating_point())
        for x in tensors(output)
        if x.dim()
    )


class _PaddingJoiner(Joiner):
    """Gives each chunk back the columns that were `dropped`, as zeros, and puts the rows in their order."""

    root, remedy = "output", ""

    def __init__(self, groups: Sequence[Sequence[int]], dropped: Sequence[int], weights: Weights) -> None:
        self._groups, self._dropped, self._weights = groups, dropped, weights

    @property
    def rows(self) -> list[int]:
        return list(map(len, self._groups))

    def tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        self.require(Tensor, parts, path)
        if not parts[0].dim():
            return self._weights.combine(parts)
        if any(x.dim() < 2 or len(x) != rows for x, rows in zip(parts, self.rows, strict=True)):
            raise CannotSlice(f"Its {describe(path, self.root)} does not have one entry for each token.")
        padded = [
            torch.cat([x, x.new_zeros(len(x), dropped, *x.shape[2:])], 1)
            for x, dropped in zip(parts, self._dropped, strict=True)
        ]
        rows = dict(zip(chain(*self._groups), chain(*padded), strict=True))
        return torch.stack([rows[row] for row in range(len(rows))])

    def _has_value_per_row(self, parts: Sequence[Any], path: Path) -> bool:
        return False
