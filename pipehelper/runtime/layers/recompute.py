"""`recompute=`: a layer keeps only its inputs, and runs again in the backward pass just as it first did."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipehelper import _torch
from pipehelper.batch import snapshot, tensors
from pipehelper.runtime.context import LayerCall, LayerHook, Proceed
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.layers.replay_state import ReplayState
from pipehelper.runtime.memory.aliases import alias_groups, clone_group


class Recompute(LayerHook):
    """`lazily` says that the model is not known to write to its attributes; see `ReplayState`."""

    def __init__(self, lazily: bool) -> None:
        self._lazily = lazily
        self._clones = _Clones()

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if not (call.layer.recomputed and torch.is_grad_enabled()):
            return proceed(call)
        state = ReplayState(call.module, self._lazily and not call.compiled)
        arguments, given = self._clones.of((call.args, call.kwargs))
        recomputation = _Recomputation(proceed, call, state, arguments)
        versions = list(map(_torch.version, given))
        with state.recording():
            output = recomputation.run_first()
        if versions != list(map(_torch.version, given)):
            recomputation.expect_writes()
        return output


class _Recomputation:
    """One call of a recomputed layer. The autograd graph keeps it alive for as long as it may be replayed."""

    def __init__(self, proceed: Proceed, call: LayerCall, state: ReplayState, arguments: Any) -> None:
        self._proceed, self._state, self._arguments = proceed, state, arguments
        self._first: LayerCall | None = call
        self._replay = replace(call, args=(), kwargs={}, is_replay=True)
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

    def _run(self, _: Tensor) -> Any:
        if (call := self._first) is not None:
            self._first = None
            with nullcontext() if self._in_models_checkpoint else call.context.not_in_checkpoint():
                return self._proceed(call)
        # Autograd may ask for this on any thread, so the replay gets a context of its own.
        call = self._replay
        context = call.context.for_replay(call.device)
        try:
            with (
                auto_device(False),
                self._state.rewound(),
                context.entered(in_checkpoint=self._in_models_checkpoint),
            ):
                # The layer may append to a cache or overwrite an input, and a second backward needs them too.
                args, kwargs = (
                    _Clones().of(self._arguments)[0] if self._writes_inputs else snapshot(self._arguments)
                )
                return self._proceed(replace(call, context=context, args=args, kwargs=kwargs))
        finally:
            context.close()


class _Clones:
    """Copies of the inputs of one chunk's layers.

    The layer or the model may overwrite an input before the replay, in any chunk, so the replay needs a
    copy. The original is then usually freed. A tensor that many layers take, such as a mask, is copied once.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], list[weakref.ref[Tensor]]] = {}

    def of(self, arguments: Any) -> tuple[Any, list[Tensor]]:
        """A copy of all in `arguments` that could change, and the tensors that were cloned for it."""
        given = [tensor for tensor in tensors(arguments) if not isinstance(tensor, nn.Parameter)]
        clones: dict[int, Tensor] = {}
        for group in alias_groups(given):
            clones.update(zip(map(id, group), self._of_group(group), strict=True))

        def clone_of(tensor: Tensor) -> Tensor:
            if id(tensor) not in clones and not isinstance(tensor, nn.Parameter):  # one inside a plain object
                given.append(tensor)
                clones[id(tensor)] = self._of_group([tensor])[0]
            return clones.get(id(tensor), tensor)

        return snapshot(arguments, clone_of), given

    def _of_group(self, group: list[Tensor]) -> list[Tensor]:
        key = tuple((id(tensor), _torch.version(tensor), tensor.requires_grad) for tensor in group)
        # The references are weak, so that the backward pass can free clones as it goes.
        known = [reference() for reference in self._made.get(key, ())]
        alive = [tensor for tensor in known if tensor is not None]
        if len(alive) == 2 * len(group):  # the originals are alive too, so their ids have not been reused
            return alive[len(group) :]
        clones = clone_group(group)
        for tensor, clone in zip(group, clones, strict=True):
            if type(tensor) is Tensor:
                vars(clone).update(vars(tensor))
        self._made[key] = [weakref.ref(tensor) for tensor in (*group, *clones)]
        return clones
