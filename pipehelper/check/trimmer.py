"""Deciding whether a checked step or call of a causal model may leave out its padding.

A model that can be sliced computes the start of a row without the rest, so that proof serves here too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from torch import nn

from pipehelper.batch import Cut
from pipehelper.batch.rows import even_rows
from pipehelper.calls.chunk_count import chunk_count
from pipehelper.calls.sliced import parts_of
from pipehelper.calls.training import PreparedStep, default_loss
from pipehelper.calls.trimmed import TrimmedCall, TrimmedStep, ends_in_zeros, loss_in_pieces
from pipehelper.check.rounding import without_rounding
from pipehelper.check.short_row import Traits
from pipehelper.check.siblings import watch_siblings
from pipehelper.check.slicer import Slicer, by_name
from pipehelper.check.slicing import short_trial
from pipehelper.check.trial import Reference, Trial, copy_of
from pipehelper.loss.weights import Weights
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.state.carried import CarriedState
from pipehelper.slices.head import large_head
from pipehelper.slices.method import Method
from pipehelper.slices.tokens import CannotSlice, Tokens
from pipehelper.slices.trimming import (
    Head,
    everywhere,
    group_rows,
    in_any_row,
    in_each_row,
    needed_lengths,
    trimmed,
    used,
)

T = TypeVar("T")

_SHORTEST = 32  # no row is trimmed to less than the one that was checked
_WORTH_IT = 0.9  # the largest share of the tokens that is needed
_MOST_VERDICTS = 64


class Trimmer:
    """For one pipeline. Its methods give up, without a word, where trimming would be wrong or save little."""

    def __init__(self, engine: Engine, slicer: Slicer) -> None:
        self._engine, self._slicer = engine, slicer
        self._verdicts: dict[Hashable, Any] = {}

    def step(self, batch: Any, cut: Callable[[], Cut]) -> PreparedStep | None:
        """One with the model's own loss. `cut` gives the batch's ordinary chunks."""
        if isinstance(batch, Mapping):
            with suppress(CannotSlice):
                return self._step(Tokens.of(batch), cut)
        return None

    def call(
        self, engine: Engine, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """As `Slicer.call`.

        The caller may read the outputs anywhere. So they must be zero for padding, as TRL's are.
        """
        if kwargs.get("labels") is not None and kwargs.get("attention_mask") is not None:
            with suppress(CannotSlice):
                return self._call(engine, module, function, Tokens.of(by_name(module, args, kwargs)))
        return NotImplemented

    def _step(self, tokens: Tokens, cut: Callable[[], Cut]) -> PreparedStep | None:
        if not _may_trim(tokens) or (scored := tokens.scored(shifted=True)) is None:
            return None
        if not scored.any() or len(rows := cut().rows) == 1:
            return None
        large = large_head(self._engine.model, float(scored.sum()) / len(rows))
        if large is None and scored.float().mean() >= _WORTH_IT:
            return None
        method, kind = self._slicer.method_for_own_loss(parts_of(tokens, rows))
        head = self._verdict(kind, partial(self._best_head, tokens, method))
        if large is not None and not self._verdict(
            (kind, large), partial(self._takes_pieces, tokens, method, large)
        ):
            large = None
        if head is None or (scored := tokens.scored(method.shifts)) is None:
            return None
        lengths = needed_lengths(scored, _SHORTEST)
        groups = group_rows(lengths, len(rows))
        chunks = [trimmed(tokens.with_rows(each), lengths[each[0]], method.shifts, head) for each in groups]
        weights = [float(scored[each].sum()) for each in groups]
        return TrimmedStep(Cut(chunks, list(map(len, groups)), 0), Weights(weights, sum(weights)), head=large)

    def _call(self, engine: Engine, module: nn.Module, function: Callable[..., Any], tokens: Tokens) -> Any:
        if not _may_trim(tokens):
            return NotImplemented
        lengths = [each or _SHORTEST for each in needed_lengths(used(tokens), _SHORTEST)]
        if sum(lengths) > _WORTH_IT * tokens.rows * tokens.length:
            return NotImplemented
        most = chunk_count(engine, tokens.kwargs, module)
        if len(rows := even_rows(tokens.rows, most(tokens.main) if callable(most) else most)) == 1:
            return NotImplemented
        method, kind = self._slicer.method_for_call(module, function, parts_of(tokens, rows))
        call = TrimmedCall(function, kind, method)
        if not self._verdict(kind, partial(self._is_right, call, tokens)):
            return NotImplemented
        try:
            output = call.outputs(engine, tokens, lengths, len(rows))
        except CarriedState:
            self._verdicts[kind] = False
            return NotImplemented
        watch_siblings(output, engine.warnings)
        return output

    def _verdict(self, kind: Hashable, find: Callable[[], T]) -> T | None:
        if kind not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
            try:
                self._verdicts[kind] = find()
            except CannotSlice:
                self._verdicts[kind] = None
        return self._verdicts[kind]

    def _best_head(self, tokens: Tokens, method: Method) -> Head | None:
        """The best way to run the head that gives the plain result on a short row, if there is any."""
        loss, kwargs = partial(default_loss, self._engine.model), _short_row(tokens, method)

        def agrees(trial: Trial, reference: Reference, head: Head) -> bool:
            short = Tokens.of(kwargs)
            scored = short.scored(method.shifts)
            assert scored is not None
            chunk = trimmed(short, int(scored.any(0).nonzero().max()) + 1, method.shifts, head)
            return _agrees(trial, reference, loss, chunk)

        heads = [in_each_row, in_any_row, everywhere] if method.shifts else [everywhere]
        with short_trial(self._engine) as trial:
            reference = trial.reference(loss, kwargs, bool(self._engine.plan.recomputed))
            return next((head for head in heads if agrees(trial, reference, head)), None)

    def _takes_pieces(self, tokens: Tokens, method: Method, head: nn.Linear) -> bool:
        """A kernel that replaces `cross_entropy` would get the head's placeholder."""
        loss, kwargs = partial(default_loss, self._engine.model), _short_row(tokens, method)
        with short_trial(self._engine) as trial:
            reference = trial.reference(loss, kwargs, bool(self._engine.plan.recomputed))
            return _agrees(trial, reference, partial(loss_in_pieces, head, loss), kwargs)

    def _is_right(self, call: TrimmedCall, tokens: Tokens) -> bool:
        if call.method.fills_cache:
            return False
        kwargs, are_zero = _short_row(tokens, call.method), []
        short = Tokens.of(copy_of(kwargs))
        lengths = needed_lengths(used(short), 1, multiple=1)
        dropped = [short.length - each for each in lengths]

        def plain(kwargs: dict[str, Any]) -> Any:
            # A few positions could pass for rounding, so this is tested exactly.
            are_zero.append(ends_in_zeros(output := call.function(**kwargs), dropped))
            return output

        with short_trial(self._engine) as trial:
            reference = trial.reference(plain, kwargs, bool(self._engine.plan.recomputed))
            if not all(are_zero) or not any(dropped):
                return False
            outcome = trial.outcome(lambda: trial.backward(call.outputs(trial.engine, short, lengths, 2)))
            outcome = without_rounding(outcome, reference.outcome, reference.tolerance)
            return trial.difference(outcome, reference, is_call=True) is None


def _agrees(trial: Trial, reference: Reference, loss: Callable[[Any], Any], chunk: Any) -> bool:
    try:
        outcome = trial.reference(loss, chunk, reference.recomputes).outcome
    except (TypeError, ValueError, IndexError, RuntimeError):  # as for a logits_to_keep that it cannot take
        return False
    outcome = without_rounding(outcome, reference.outcome, reference.tolerance)
    return trial.difference(outcome, reference, is_call=False) is None


def _may_trim(tokens: Tokens) -> bool:
    is_plain = tokens.cache is None and not (tokens.logits_to_keep or tokens.has_offsets)
    return is_plain and tokens.length > _SHORTEST and not tokens.is_packed


def _short_row(tokens: Tokens, method: Method) -> dict[str, Any]:
    return Traits.of([tokens], None, getattr(method.config, "pad_token_id", None)).short_row(tokens)
