"""`forward_backward` with `check=True`: the verdict on a loss says how to cut and weigh its batch."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipehelper.batch import Cut, cut
from pipehelper.batch.fixed import concatenate
from pipehelper.batch.markers import MAX_CHUNKS
from pipehelper.calls.training import ComputeLoss, PreparedStep, Scaling
from pipehelper.check.calls import CheckedCalls
from pipehelper.check.checker import Decision
from pipehelper.check.layouts import has_chunks
from pipehelper.check.subjects import Loss
from pipehelper.check.verdicts import Way
from pipehelper.loss.candidates import Basis, Counts, Weighting
from pipehelper.loss.counts import weigh
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import Weights, default_weights

Weight = Callable[[Any], Any] | None


class CheckedSteps:
    """`calls` makes the model's calls inside a loss that is taken whole."""

    def __init__(self, calls: CheckedCalls) -> None:
        self._calls, self._engine, self._checker = calls, calls.engine, calls.checker
        self._units: dict[Hashable, Weighting] = {}  # what each kind of loss was found to be a mean over

    @contextmanager
    def prepared(
        self, batch: Any, compute_loss: ComputeLoss, weight: Weight, scaling: Scaling
    ) -> Iterator[PreparedStep]:
        """The block is where to run the step."""
        engine, inner_calls = self._engine, self._calls.inner_calls
        given = self._calls.batch(batch, engine.model, is_call=False)
        loss = Loss(given, compute_loss, weight, engine.model, scaling.scaler is not None)
        if has_chunks(batch):
            yield self._already_cut(loss, scaling)
            return
        with self._checker.decision(engine, loss, inner_calls) as decision:
            self._checker.report(loss, decision.verdict)
            way, marked = decision.verdict.way, decision.batch
            if marked is not None and way is Way.CUT:
                weights = self._in_callers_unit(loss, decision, scaling)
                # Replicas have agreed on the step by the time of its first loss, so they must go on with it.
                on_loss = decision.verdict.formulas.watch(may_stop=scaling.replicas is None)
                yield PreparedStep(marked.pieces, weights, on_loss=on_loss)
            elif marked is not None and way is Way.UNCHECKED:
                yield PreparedStep(marked.pieces, weight)
            else:
                pieces = given.whole()
                total = self._weight_of_whole(loss, decision, pieces, scaling)
                yield PreparedStep(
                    pieces, total, partial(inner_calls, names={}) if way is Way.INNER else None
                )

    def _already_cut(self, loss: Loss, scaling: Scaling) -> PreparedStep:
        """`Chunks` stay as they are. The check only finds out what the loss is a mean over."""
        batch, on_doubt = loss.batch, self._engine.warnings.once
        pieces = cut(
            batch.value, batch.most, main_input=batch.main_input, model=batch.model, on_doubt=on_doubt
        )
        if loss.weight is not None or len(pieces.rows) == 1 or scaling.replicas is not None:
            return PreparedStep(pieces, loss.weight)
        loss = replace(loss, batch=replace(batch, value=_several_rows(pieces), most=MAX_CHUNKS, model=None))
        with self._checker.decision(self._engine, loss, None) as decision:
            verdict = decision.verdict
        if verdict.way is not Way.CUT:
            self._checker.reports.unweighted_chunks(verdict)
            return PreparedStep(pieces, None)
        if (found := verdict.fits[()].left[0]) is Basis.SUM:
            return PreparedStep(pieces, Weights([1.0] * len(pieces.rows), 1.0))
        totals = [_total(found, chunk, rows) for chunk, rows in zip(pieces.chunks, pieces.rows, strict=True)]
        each = [total for total in totals if total is not None]
        return PreparedStep(pieces, Weights(each, sum(each)) if each == totals else None)

    def _in_callers_unit(self, loss: Loss, decision: Decision, scaling: Scaling) -> Weights:
        """The chunks' weights. Their total weighs the batch against others, which the check cannot see."""
        assert decision.batch is not None and decision.counts is not None
        pieces, counts, reports = decision.batch.pieces, decision.counts, self._checker.reports
        weights, (found, *others) = decision.weights[()], decision.verdict.fits[()].left
        normalizer = scaling.normalizer
        if decision.is_new:
            self._units[loss.kind(pieces)] = found
        if found is Basis.GIVEN or (found is Basis.SUM and normalizer is not None):
            return weights
        if loss.weight is not None:
            reports.wrong_weight()
            return weights.scaled_to(sum(weigh(pieces.chunks, loss.weight)))
        if scaling.replicas is not None and found != decision.verdict.default:
            reports.unit_of_replicas()
            return weights.scaled_to(_default_total(decision.verdict.default, decision.batch.value, pieces))
        if normalizer is not None and found is Basis.ROWS:
            self._doubt_unit(counts, pieces, normalizer, others)
        return weights

    def _weight_of_whole(
        self, loss: Loss, decision: Decision, pieces: Cut, scaling: Scaling
    ) -> Weights | Weight:
        """An uncut batch needs a weight only for `result.weight`, a normalizer or replicas."""
        is_alone = scaling.replicas is None and scaling.normalizer is None
        unit = self._units.get(loss.kind(pieces)) if scaling.replicas is None else None
        if loss.weight is not None:
            total = weigh(pieces.chunks, loss.weight)[0]
        else:
            total = _default_total(unit or decision.verdict.default, loss.batch.value, pieces)
        if scaling.normalizer is not None and loss.weight is unit is None and total == pieces.rows[0]:
            self._doubt_unit(Counts(loss.batch.value, pieces.rows[0], None), pieces, scaling.normalizer)
        if not total and is_alone:
            return Weights([1.0], 1.0)  # a loss may have other terms than that of the scored labels
        if unit is None and not decision.verdict.cause:
            return loss.weight  # the batch is too small to cut, so the step itself knows best
        return Weights([total], total)

    def _doubt_unit(
        self, counts: Counts, pieces: Cut, normalizer: float, fitting: Container[Weighting] | None = None
    ) -> None:
        """The batch is weighed by its rows. Warn if `normalizer` could as well count what a mask leaves."""
        rows = sum(pieces.rows)
        if normalizer > rows and not self._engine.warnings.has_warned("normalizer"):
            possible = (each for each in counts.padding() if fitting is None or each in fitting)
            if any(rows < counts.weights(each, pieces).total <= normalizer for each in possible):
                self._checker.reports.unit_of_normalizer(normalizer, rows)


def _several_rows(pieces: Cut) -> Any:
    """The largest chunk, or the first few together if each is a single row and their shapes allow it."""
    if (most := max(pieces.rows)) == 1:
        with suppress(ValueError, TypeError):
            return concatenate(pieces.chunks[:8], pieces.dim)
    return pieces.chunks[pieces.rows.index(most)]


def _total(weighting: Weighting, batch: Any, rows: int) -> float | None:
    """What a whole batch weighs, if it has the tensor that `weighting` reads."""
    counts = Counts(batch, rows, None)
    return counts.weights(weighting, Cut([batch], [rows], 0)).total if counts.count([weighting]) else None


def _default_total(weighting: Weighting | None, batch: Any, pieces: Cut) -> float:
    total = None if weighting is None else _total(weighting, batch, sum(pieces.rows))
    return sum(default_weights(pieces, LossInfo())) if total is None else total
