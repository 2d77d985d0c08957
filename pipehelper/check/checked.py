"""`forward_backward` and `pipe(...)` with `check=True`. Each runs in the way that its verdict says."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from pipehelper.batch import Cut
from pipehelper.calls import inference, whole
from pipehelper.calls.training import ComputeLoss, PreparedStep, Scaling
from pipehelper.check.checker import Checker, Decision
from pipehelper.check.joins import RuleJoiner
from pipehelper.check.layouts import Batch, MostChunks
from pipehelper.check.subjects import Call, Loss
from pipehelper.check.verdicts import Way
from pipehelper.loss.candidates import Basis, Counts, Weighting
from pipehelper.loss.counts import weigh
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import Weights, default_weights
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.wrappers import Redirect
from pipehelper.runtime.state.carried import CarriedState

Weight = Callable[[Any], Any] | None


class CheckedCalls:
    """`most` is for `cut`. Its batches must hold no `Chunks`, which have no whole to compare with."""

    def __init__(self, engine: Engine, most: MostChunks) -> None:
        self._engine, self._most, self._checker = engine, most, Checker(engine)
        self._units: dict[Hashable, Weighting] = {}  # what each kind of loss was found to be a mean over
        self._spread = _spread_modules(engine)

    @contextmanager
    def step(
        self, batch: Any, compute_loss: ComputeLoss, weight: Weight, scaling: Scaling
    ) -> Iterator[PreparedStep]:
        """The block is where to run the step."""
        engine = self._engine
        given = self._batch(batch, engine.model, is_call=False)
        loss = Loss(given, compute_loss, weight, engine.model, scaling.scaler is not None)
        with self._checker.decision(engine, loss, self._inner_calls) as decision:
            way, marked = decision.verdict.way, decision.batch
            if marked is not None and way is Way.CUT:
                yield PreparedStep(marked.pieces, self._in_callers_unit(loss, decision, scaling))
            elif marked is not None and way is Way.UNCHECKED:
                yield PreparedStep(marked.pieces, weight)
            else:
                inner_calls = partial(self._inner_calls, names={}) if way is Way.INNER else None
                pieces = given.whole()
                yield PreparedStep(
                    pieces, self._weight_of_whole(loss, decision, pieces, scaling), inner_calls
                )

    def call(
        self, args: Any, kwargs: Any, function: Callable[..., Any] | None = None, weight: Weight = None
    ) -> Any:
        """The model's outputs, or those of a `function` that calls it, on the device of the first input."""
        engine, model = self._engine, self._engine.model
        batch = self._batch((args, kwargs), model, is_call=True)
        call = Call(batch, function, weight, function or model, None if function else model, "")
        return inference.send_home(
            engine, self._run(engine, call, {}, is_outermost=True), batch.whole().chunks[0]
        )

    def _inner_calls(self, engine: Engine, names: dict[str, None]) -> Redirect:
        """It adds to `names` those of the modules whose calls it cuts."""

        def cut_call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            batch = self._batch((args, kwargs), module, is_call=True)
            if (name := self._spread.get(id(module))) is None or not batch.has_rows():
                return whole.run(engine, lambda _: forward(*args, **kwargs), None, None)
            return self._run(engine, Call(batch, None, None, forward, module, name), names)

        return cut_call

    def _run(self, engine: Engine, call: Call, names: dict[str, None], is_outermost: bool = False) -> Any:
        with self._checker.decision(engine, call, self._inner_calls) as decision:
            verdict = decision.verdict
            if verdict.way is Way.UNCHECKED and decision.batch is not None:
                return inference.call(engine, decision.batch.pieces, call.function)
            if verdict.way is Way.CUT and decision.batch is not None:
                pieces = decision.batch.pieces
                try:
                    outputs = call.outputs(engine, pieces, nullcontext)
                except CarriedState:
                    verdict.way = Way.WHOLE  # the step has said why
                else:
                    try:
                        names[call.name] = None
                        return RuleJoiner(verdict.rules, pieces.rows, decision.weights).join(outputs)
                    except (ValueError, TypeError) as error:
                        del outputs
                        self._checker.give_up(call.title, verdict, str(error).strip())
            cut_call = self._inner_calls(engine, names) if verdict.way is Way.INNER else None
            batch = call.batch.whole().chunks[0] if is_outermost else call.batch.value
            return whole.run(engine, call, batch, cut_call, moves_batch=is_outermost, within=call.module)

    def _batch(self, value: Any, module: nn.Module, is_call: bool) -> Batch:
        batch = Batch(value, self._most, getattr(module, "main_input_name", None), is_call)
        # A sample is too small to be worth cutting, but it stands for a batch that is.
        return replace(batch, most=2) if self._checker.is_checking else batch

    def _in_callers_unit(self, loss: Loss, decision: Decision, scaling: Scaling) -> Weights:
        """The chunks' weights. Their total weighs the batch against others, which the check cannot see."""
        assert decision.batch is not None and decision.counts is not None
        verdict, pieces, counts, reports = (
            decision.verdict,
            decision.batch.pieces,
            decision.counts,
            self._checker.reports,
        )
        weights, (found, *others) = decision.weights[()], verdict.fits[()].left
        normalizer = scaling.normalizer
        if normalizer is not None:
            self._units[loss.kind(pieces)] = found
        if found is Basis.GIVEN or (found is Basis.SUM and normalizer is not None):
            return weights
        if loss.weight is not None:
            reports.wrong_weight()
            return weights.scaled_to(sum(weigh(pieces.chunks, loss.weight)))
        if scaling.replicas is not None and found != verdict.default:
            reports.unit_of_replicas()
            return weights.scaled_to(_default_weight(verdict.default, counts, pieces))
        if normalizer is not None and found is Basis.ROWS:
            totals = (counts.weights(each, pieces).total for each in others if counts.is_of_integers(each))
            if any(weights.total < total <= normalizer for total in totals):
                reports.unit_of_normalizer(normalizer, weights.total)
        return weights

    def _weight_of_whole(
        self, loss: Loss, decision: Decision, pieces: Cut, scaling: Scaling
    ) -> Weights | Weight:
        """An uncut batch needs a weight only for `result.weight`, a normalizer or replicas."""
        is_alone = scaling.replicas is None and scaling.normalizer is None
        unit = self._units.get(loss.kind(pieces)) if scaling.replicas is None and not is_alone else None
        if loss.weight is not None:
            total = weigh(pieces.chunks, loss.weight)[0]
        else:
            counts = Counts(loss.batch.value, pieces.rows[0], None)
            total = _default_weight(unit or decision.verdict.default, counts, pieces)
        if not total and is_alone:
            return Weights([1.0], 1.0)  # a loss may have other terms than that of the scored labels
        if unit is None and not decision.verdict.cause:
            return loss.weight  # the batch is too small to cut, so the step itself knows best
        return Weights([total], total)


def _default_weight(weighting: Weighting | None, counts: Counts, pieces: Cut) -> float:
    if weighting is None or not counts.count([weighting]):
        return sum(default_weights(pieces, LossInfo()))
    return counts.weights(weighting, pieces).total


def _spread_modules(engine: Engine) -> dict[int, str]:
    """The names, by id, of the modules whose layers lie on several workers. Only their calls can overlap."""
    workers: dict[str, set[int]] = {}
    for stage in engine.plan.stages:
        for name in stage.layers:
            while name:
                name = name.rpartition(".")[0]
                workers.setdefault(name, set()).add(stage.worker)
    return {id(engine.model.get_submodule(name)): name for name, each in workers.items() if len(each) > 1}
