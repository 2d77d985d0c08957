"""Deciding whether a checked step with the model's own loss may leave out its padding and unscored logits.

A model that can be sliced computes the start of a row without the rest, so that proof serves here too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pipehelper.batch import Cut
from pipehelper.calls.sliced import parts_of
from pipehelper.calls.training import PreparedStep, default_loss
from pipehelper.check.rounding import without_rounding
from pipehelper.check.short_row import Traits
from pipehelper.check.slicer import Slicer
from pipehelper.check.slicing import short_trial
from pipehelper.check.trial import Reference, Trial
from pipehelper.loss.weights import Weights
from pipehelper.runtime.engine import Engine
from pipehelper.slices.method import Method
from pipehelper.slices.tokens import CannotSlice, Tokens
from pipehelper.slices.trimming import Head, group_rows, in_any_row, in_each_row, scored_lengths, trimmed

_SHORTEST = 32  # no row is trimmed to less than the one that was checked
_WORTH_IT = 0.9  # the largest share of scored tokens


class Trimmer:
    """For one pipeline."""

    def __init__(self, engine: Engine, slicer: Slicer) -> None:
        self._engine, self._slicer = engine, slicer
        self._heads: dict[Hashable, list[Head | None]] = {}

    def step(self, batch: Any, cut: Callable[[], Cut]) -> PreparedStep | None:
        """None where it would be wrong, or would save little. `cut` gives the batch's ordinary chunks."""
        if isinstance(batch, Mapping):
            with suppress(CannotSlice):
                return self._step(Tokens.of(batch), cut)
        return None

    def _step(self, tokens: Tokens, cut: Callable[[], Cut]) -> PreparedStep | None:
        if tokens.length <= _SHORTEST or tokens.cache is not None or tokens.logits_to_keep:
            return None
        scored = tokens.scored(shifted=True)
        if scored is None or not 0 < scored.float().mean() < _WORTH_IT or tokens.is_packed:
            return None
        if tokens.has_offsets or len(rows := cut().rows) == 1:
            return None
        method, kind = self._slicer.method_for_own_loss(parts_of(tokens, rows))
        if kind not in self._heads:
            self._heads[kind] = self._right_heads(tokens, method)
        if not self._heads[kind] or (scored := tokens.scored(method.shifts)) is None:
            return None
        lengths, head = scored_lengths(scored, _SHORTEST), self._heads[kind][0]
        groups = group_rows(lengths, len(rows))
        chunks = [trimmed(tokens.with_only(each), lengths[each[0]], method.shifts, head) for each in groups]
        weights = [float(scored[each].sum()) for each in groups]
        return PreparedStep(Cut(chunks, list(map(len, groups)), 0), Weights(weights, sum(weights)))

    def _right_heads(self, tokens: Tokens, method: Method) -> list[Head | None]:
        """The best way to run the head that gives the plain result on a short row, if there is any."""
        traits = Traits.of([tokens], None, getattr(method.config, "pad_token_id", None))
        loss, kwargs = partial(default_loss, self._engine.model), traits.short_row(tokens)

        def agrees(trial: Trial, reference: Reference, head: Head | None) -> bool:
            short = Tokens.of(kwargs)
            scored = short.scored(method.shifts)
            assert scored is not None
            chunk = trimmed(short, int(scored.any(0).nonzero().max()) + 1, method.shifts, head)
            try:
                outcome = trial.reference(loss, chunk, reference.recomputes).outcome
            except (TypeError, ValueError, IndexError, RuntimeError):  # it takes no such logits_to_keep
                return False
            outcome = without_rounding(outcome, reference.outcome, reference.tolerance)
            return trial.difference(outcome, reference, is_call=False) is None

        heads: list[Head | None] = [in_each_row, in_any_row, None] if method.shifts else [None]
        with suppress(CannotSlice), short_trial(self._engine) as trial:
            reference = trial.reference(loss, kwargs, bool(self._engine.plan.recomputed))
            return next(([head] for head in heads if agrees(trial, reference, head)), [])
        return []
