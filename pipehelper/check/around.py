"""The user's code runs whole, and the model's calls inside it are sliced.

The outputs of such a call are joined side by side, and cannot be differentiated twice. Code that needs more
of the graph than that is found out before any gradient is added, and runs again without slices.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch import snapshot, tensors
from pipehelper.calls import whole
from pipehelper.calls.training import AroundChunk, ComputeLoss, PreparedStep, Scaling, StepRecord
from pipehelper.check.siblings import awaits_gradient
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.wrappers import Redirect

NEEDS_GRAPH = "Its loss takes gradients of its own, or waits for that of one of the model's outputs."


class AroundSlices:
    """One run of such code.

    Args:
        sliced_call: Gives a module's outputs, or `NotImplemented`.
        give_up: Is called if the code needs the graph.
    """

    def __init__(self, sliced_call: Callable[..., Any], give_up: Callable[[], None] = lambda: None) -> None:
        self._sliced_call, self._give_up = sliced_call, give_up
        self._has_graph = self._has_given_up = False
        self._siblings: list[Tensor] = []

    def inner_calls(self, engine: Engine) -> Redirect:
        return partial(self._call, engine)

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """`function(batch)`, inside a whole run whose calls go to `inner_calls`."""
        spare = snapshot(batch, Tensor.clone) if torch.is_grad_enabled() else batch  # it may change the batch
        try:
            result = function(batch)
            if not any(map(awaits_gradient, self._siblings)):
                return result
            del result
        except RuntimeError as error:
            if not (self._has_graph and _is_from_autograd_grad(error)):
                raise
        finally:
            self._siblings.clear()
        self._has_given_up = True
        result = function(spare)
        self._give_up()  # only now, since an error that comes again was none of the slices' making
        return result

    def _call(
        self, engine: Engine, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        output = (
            NotImplemented if self._has_given_up else self._sliced_call(engine, module, forward, args, kwargs)
        )
        if output is NotImplemented:
            return whole.run(engine, lambda _: forward(*args, **kwargs), None, None)
        connected = [each for each in tensors(output) if each.requires_grad]
        self._has_graph |= bool(connected)
        self._siblings += connected if len(connected) > 1 else ()
        return output


@dataclass(frozen=True, kw_only=True)
class StepAroundSlices(PreparedStep):
    """A step of one chunk. `new` gives what makes a run of its loss."""

    new: Callable[[], AroundSlices]

    def run(
        self, engine: Engine, compute_loss: ComputeLoss, scaling: Scaling, around: AroundChunk = nullcontext
    ) -> StepRecord:
        code = self.new()
        step = replace(self, inner_calls=code.inner_calls)
        return PreparedStep.run(
            step, engine, lambda model, batch: code.run(partial(compute_loss, model), batch), scaling, around
        )


def code_of(function: Callable[..., Any]) -> object:
    """The same for a closure that is made anew at each step."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _is_from_autograd_grad(error: RuntimeError) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, torch.OutOfMemoryError) and any(
        frame.f_code is torch.autograd.grad.__code__ for frame in frames
    )
