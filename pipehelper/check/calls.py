"""`pipe(...)` with `check=True`, and the model's calls inside a whole run. Each goes by its verdict."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from pipehelper.batch import first_device, leaves, uncut
from pipehelper.batch.markers import Marker
from pipehelper.calls import inference, whole
from pipehelper.calls.chunk_count import as_one_chunk, chunk_count
from pipehelper.check.checker import Checker, Decision
from pipehelper.check.joins import RuleJoiner
from pipehelper.check.layouts import Batch, MostChunks
from pipehelper.check.siblings import watch_siblings
from pipehelper.check.slicer import Slicer
from pipehelper.check.subjects import Call
from pipehelper.check.trimmer import Trimmer
from pipehelper.check.verdicts import Way
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.wrappers import Redirect
from pipehelper.runtime.state.carried import CarriedState

_NOT_CUT: Any = object()


class CheckedCalls:
    """`most` is for `cut`, in place of the pipeline's own number of chunks."""

    def __init__(
        self, engine: Engine, slicer: Slicer, trimmer: Trimmer, most: MostChunks | None = None
    ) -> None:
        self.engine, self.checker, self._most = engine, Checker(engine), most
        self._slicer, self._trimmer, self._spread = slicer, trimmer, _spread_modules(engine)

    def call(
        self, args: Any, kwargs: Any, function: Callable[..., Any] | None, weight: Callable[[Any], Any] | None
    ) -> Any:
        """The model's outputs, or those of a `function` that calls it, on the device of the first input."""
        engine, model = self.engine, self.engine.model
        output = NotImplemented if function else self._trimmer.call(engine, model, model, args, kwargs)
        if output is not NotImplemented:
            return output
        batch = self.batch((args, kwargs), model, is_call=True)
        call = Call(batch, function, weight, function or model, "", module=None if function else model)
        return inference.send_home(
            engine,
            self._run(engine, call, {}, first_device(batch.whole().chunks[0])),
            batch.whole().chunks[0],
        )

    def spans_workers(self, module: nn.Module) -> bool:
        return id(module) in self._spread

    def call_of_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A call that the user's code makes of a module that spans workers, as if there were no pipeline."""
        inputs = uncut((args, kwargs))
        output = self.inner_calls(self.engine, {}, first_device(inputs))(module, forward, args, kwargs)
        return inference.send_home(self.engine, output, inputs)

    def inner_calls(
        self, engine: Engine, names: dict[str, None], home: torch.device | None = None
    ) -> Redirect:
        """It adds to `names` those of the modules whose calls it cuts. `home` is as for `Step`."""

        def cut_call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if not self.checker.is_checking:
                for attempt in (self._slicer.call, self._trimmer.call):
                    if (output := attempt(engine, module, forward, args, kwargs)) is not NotImplemented:
                        return output
            batch = self.batch((args, kwargs), module, is_call=True)
            if (name := self._spread.get(id(module))) is None:
                return whole.run(engine, lambda _: forward(*args, **kwargs), None, None)
            if not batch.has_rows():  # such as a list of texts, of which it may make tensors for its parts
                inner = self.inner_calls(engine, names)
                return whole.run(engine, lambda _: forward(*args, **kwargs), None, inner, within=module)
            return self._run(
                engine, Call(batch, None, None, forward, name, module=module, is_inner=True), names, home
            )

        return cut_call

    def batch(self, value: Any, module: nn.Module, is_call: bool) -> Batch:
        # A sample may be too small to be worth cutting, but it stands for a batch that is.
        most = 2 if self.checker.is_checking else self._most or chunk_count(self.engine, value, module)
        return Batch(value, most, getattr(module, "main_input_name", None), is_call, module)

    def _run(self, engine: Engine, call: Call, names: dict[str, None], home: torch.device | None) -> Any:
        with self.checker.decision(engine, call, self.inner_calls) as decision:
            output = self._in_chunks(engine, call, decision, home)
            self.checker.report(call, decision.verdict)
            if output is not _NOT_CUT:
                names[call.name] = None
                return output
            cut_call = self.inner_calls(engine, names) if decision.verdict.way is Way.INNER else None
            call = (call.opened() or call) if decision.verdict.is_opened else call
            # The code around an inner call may rely on what the call does to its arguments.
            is_as_given = call.is_inner and not any(isinstance(x, Marker) for x in leaves(call.batch.value))
            batch = call.batch.value if is_as_given else call.batch.whole().chunks[0]
            run = call if cut_call else as_one_chunk(engine, call, call.batch.whole())
            return whole.run(engine, run, batch, cut_call, moves_batch=not call.is_inner, within=call.module)

    def _in_chunks(self, engine: Engine, call: Call, decision: Decision, home: torch.device | None) -> Any:
        verdict = decision.verdict
        if decision.batch is None or verdict.way not in (Way.CUT, Way.UNCHECKED):
            return _NOT_CUT
        pieces = decision.batch.pieces
        try:
            if verdict.way is Way.UNCHECKED:
                return inference.call(engine, pieces, call.function)
            outputs, _ = call.outputs(engine, pieces, nullcontext, verdict.settings, home)
        except CarriedState:
            verdict.way, verdict.is_reported = Way.WHOLE, True  # the step has said why
            return _NOT_CUT
        try:
            output = RuleJoiner(verdict.rules, pieces.rows, decision.weights).join(outputs)
        except (ValueError, TypeError) as error:
            verdict.give_up(str(error).strip())
            return _NOT_CUT
        watch_siblings(output, engine.warnings)
        return output


def _spread_modules(engine: Engine) -> dict[int, str]:
    """The names, by id, of the modules whose calls gain by a cut.

    Those whose layers lie on several workers overlap. A plan that streams leaves room for small chunks only.
    """
    workers: dict[str, set[int]] = {}
    for stage in engine.plan.stages:
        for name in stage.layers:
            while name:
                name = name.rpartition(".")[0]
                workers.setdefault(name, set()).add(stage.worker)
    names = (name for name, each in workers.items() if len(each) > 1 or engine.plan.streamed)
    return {id(engine.model.get_submodule(name)): name for name in names}
