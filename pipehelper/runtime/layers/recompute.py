"""`recompute=`: a layer keeps only its inputs, and runs again in the backward pass just as it first did."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.config import Layer
from pipehelper.runtime.context import LayerCall, LayerHook, Proceed
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.layers.replay_state import ReplayState
from pipehelper.runtime.layers.surroundings import Surroundings
from pipehelper.runtime.memory.clones import InputClones, for_replay

Park = Callable[[Layer, Sequence[Tensor]], Callable[[], object]]
"""Takes the copies of a layer's inputs off its device, and returns what brings them back."""


class Recompute(LayerHook):
    """`skipped` is for `ReplayState`."""

    def __init__(self, clones: InputClones, skipped: Container[int] = (), park: Park | None = None) -> None:
        self._clones, self._skipped, self._park = clones, skipped, park
        self._in_step: WeakSet[_Recomputation] = WeakSet()

    def __del__(self) -> None:
        # The chunk is closed, perhaps with a part of its graph that no backward pass has freed.
        for recomputation in list(self._in_step):
            recomputation.let_go()

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if not (call.layer.recomputed and torch.is_grad_enabled()):
            return proceed(call)
        state = ReplayState(call.module, self._skipped)
        arguments, given = self._clones.keep((call.args, call.kwargs))
        unpark = self._park and self._park(call.layer, tensors(arguments))
        recomputation = _Recomputation(proceed, call, state, arguments, unpark)
        if call.context.config.takes_turns:  # a direct call's backward pass comes after its end
            self._in_step.add(recomputation)
        versions = list(map(_torch.version, given))
        output = recomputation.run_first()
        state.after_call()
        if versions != list(map(_torch.version, given)):
            recomputation.expect_writes()
        return output


class _Recomputation:
    """One call of a recomputed layer. The autograd graph keeps it alive for as long as it may be replayed."""

    def __init__(
        self,
        proceed: Proceed,
        call: LayerCall,
        state: ReplayState,
        arguments: Any,
        unpark: Callable[[], object] | None,
    ) -> None:
        self._proceed, self._state, self._arguments, self._unpark = proceed, state, arguments, unpark
        self._first: LayerCall | None = call
        self._replay = replace(call, args=(), kwargs={}, is_replay=True)
        self._surroundings = Surroundings()
        self._writes_inputs = False
        self._in_models_checkpoint = call.context.in_checkpoint()

    def run_first(self) -> Any:
        # RReLU saves its noise before it draws it, so stopping at the last saved tensor would leave garbage.
        early_stop = not any(isinstance(module, nn.RReLU) for module in self._state.modules)
        # `checkpoint` needs a tensor to know on which kind of device autocast matters.
        hint = torch.empty(0, device=self._replay.device)
        return checkpoint(
            self._run, hint, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop
        )

    def expect_writes(self) -> None:
        self._writes_inputs = True

    def let_go(self) -> None:
        """A hook or a mode may hold the layer's output. The collector cannot see a cycle through a graph."""
        self._state.forget_hooks()
        self._surroundings.forget()

    def _run(self, _: Tensor) -> Any:
        if (call := self._first) is not None:
            self._first = None
            with nullcontext() if self._in_models_checkpoint else call.context.not_in_checkpoint():
                return self._proceed(call)
        if self._unpark is not None:
            self._unpark()
        # Autograd may ask for this on any thread, so the replay gets a context of its own.
        call = self._replay
        context = call.context.for_replay(call.device)
        try:
            with (
                auto_device(False),
                self._state.rewound(unfreezes=True),
                context.entered(in_checkpoint=self._in_models_checkpoint),
            ):
                args, kwargs = for_replay(self._arguments, self._writes_inputs)
                call = replace(call, context=context, args=args, kwargs=kwargs)
                return self._surroundings.run(partial(self._proceed, call))
        finally:
            context.close()
