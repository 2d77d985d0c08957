"""Chooses how each call of a pipeline runs: in slices, trimmed, as the check says, or simply cut by rows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from pipehelper.batch import Cut, cut, leaves
from pipehelper.batch.containers import is_cache
from pipehelper.calls import generation, inference, training
from pipehelper.calls.chunk_count import chunk_count
from pipehelper.calls.sliced import NotSliced
from pipehelper.calls.training import ComputeLoss, PreparedStep, Scaling, StepResult
from pipehelper.check.calls import CheckedCalls
from pipehelper.check.formulas import NewFormula
from pipehelper.check.layouts import MostChunks, has_chunks
from pipehelper.check.slicer import Slicer
from pipehelper.check.steps import CheckedSteps, Weight
from pipehelper.check.trimmer import Trimmer
from pipehelper.check.verification import Verification, verify
from pipehelper.replicas import Replicas, has_no_rows
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.state.carried import CarriedState

T = TypeVar("T")


class Dispatcher:
    """For one pipeline. Each call says whether it is checked, since a trainer may share the pipeline."""

    def __init__(self, engine: Engine, replicas: Replicas | None) -> None:
        self._engine, self._replicas = engine, replicas
        self.slicer = Slicer(engine)
        self._trimmer = Trimmer(engine, self.slicer)
        self.checked_calls = CheckedCalls(engine, self.slicer, self._trimmer)
        self._checked_steps = CheckedSteps(self.checked_calls)

    def call(
        self,
        args: Any,
        kwargs: Any,
        check: bool,
        function: Callable[..., Any] | None = None,
        weight: Weight = None,
        module: nn.Module | None = None,
    ) -> Any:
        """`function` takes the place of the model. It may be the forward of `module`, or else any function.

        `weight` is a hint for the check.
        """
        engine, batch = self._engine, (args, kwargs)

        def call() -> Any:
            if function is None:
                output = self.slicer.call(engine, engine.model, engine.model, args, kwargs)
            elif module is not None:
                output = self.slicer.call(engine, module, function, args, kwargs)
            else:
                output = self.slicer.call_around(function, args, kwargs)
            if output is not NotImplemented:
                return output
            if check and not has_chunks(batch):
                return self.checked_calls.call(args, kwargs, function, weight)
            try:
                return inference.call(engine, self._cut(batch, call=True), function)
            except CarriedState:
                return inference.call(engine, self._cut(batch, call=True, most=1), function)

        return self._averaged(engine.exclusively(call))

    def call_of_module(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        check: bool,
        plainly: Callable[[], Any],
    ) -> Any:
        """A call of a parallelized model or of a part of it. `plainly` makes it without the pipeline."""
        engine, calls, batch = self._engine, self.checked_calls, (args, kwargs)
        decodes = any(is_cache(type(leaf)) for leaf in leaves(batch))
        if self._replicas is None and (decodes or not calls.spans_workers(module)):
            sliced = partial(self.slicer.call, engine, module, forward, args, kwargs)
            output = engine.exclusively(sliced) if self.slicer.may_slice(batch) else NotImplemented
            return plainly() if output is NotImplemented else output
        if not check or has_chunks(batch):
            return self.call(args, kwargs, False, forward, module=module)
        return self._averaged(engine.exclusively(lambda: calls.call_of_module(module, forward, args, kwargs)))

    def generate(self, method: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        engine, slicer = self._engine, self.slicer

        def generate() -> Any:
            may_slice = slicer.may_slice((args, kwargs))
            prefill = partial(slicer.call, engine, is_prompt=True) if may_slice else None
            return generation.generate(engine, method, args, kwargs, prefill)

        return engine.exclusively(generate)

    def step(
        self, batch: Any, loss: ComputeLoss, weight: Weight, scaling: Scaling, check: bool
    ) -> StepResult:
        engine, replicas = self._engine, self._replicas

        def run(step: PreparedStep) -> StepResult:
            return step.run(engine, loss, scaling).result

        def step() -> StepResult:
            with nullcontext() if replicas is None else replicas.together(scaling.normalizer):
                if replicas is not None and has_no_rows(batch, self._main_input):
                    return training.sit_out(engine, scaling.scaler, replicas)
                try:
                    return self._first_that_runs(run, batch, loss, weight, scaling, check)
                except CarriedState:
                    return run(PreparedStep(self._cut(batch, most=1), weight))

        return engine.exclusively(step)

    def verify(self, batch: Any, loss: ComputeLoss, weight: Weight, check: bool) -> Verification:
        engine = self._engine

        def compare() -> Verification:
            run, most = lambda step: verify(engine, batch, step, loss), chunk_count(engine, as_if_large=True)
            return self._first_that_runs(run, batch, loss, weight, Scaling(), check, most)

        with torch.enable_grad():
            return engine.exclusively(compare)

    def _first_that_runs(
        self,
        run: Callable[[PreparedStep], T],
        batch: Any,
        loss: ComputeLoss,
        weight: Weight,
        scaling: Scaling,
        check: bool,
        most: MostChunks | None = None,
    ) -> T:
        """Offer `run` the ways to cut a step, best first. `most` replaces the pipeline's number of chunks."""
        rows = partial(self._cut, batch)
        step = self.slicer.step(batch, rows, loss, weight, scaling, check)
        if step is None and check and loss is training.default_loss and weight is scaling.replicas is None:
            step = self._trimmer.step(batch, rows)
        if step is not None:
            with suppress(NotSliced):
                return run(step)
        if not check:
            return run(PreparedStep(self._cut(batch, most=most), weight))
        steps = self._checked_steps
        if most is not None:
            steps = CheckedSteps(CheckedCalls(self._engine, self.slicer, self._trimmer, most))
        while True:
            with suppress(NewFormula), steps.prepared(batch, loss, weight, scaling) as step:
                return run(step)

    def _averaged(self, output: Any) -> Any:
        if self._replicas is not None:
            self._replicas.average_after_backward(output)
        return output

    def _cut(self, batch: Any, call: bool = False, most: MostChunks | None = None) -> Cut:
        model, on_doubt = self._engine.model, self._engine.warnings.once
        most = most or chunk_count(self._engine, batch)
        return cut(batch, most, main_input=self._main_input, call=call, model=model, on_doubt=on_doubt)

    @property
    def _main_input(self) -> str | None:
        return getattr(self._engine.model, "main_input_name", None)
