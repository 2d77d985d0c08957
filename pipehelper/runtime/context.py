"""What the code around a layer can know about the chunk that is running, and the interface of that code."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pipehelper import _torch
from pipehelper.runtime.config import Layer, StepConfig
from pipehelper.runtime.executor.cursor import ScheduleCursor
from pipehelper.runtime.memory.activations import ActivationCache
from pipehelper.runtime.memory.links import Transfer
from pipehelper.runtime.observations import Observations


@dataclass(slots=True)
class LayerCall:
    """One call of a layer. It is passed from hook to hook, and each may fill in or replace a part.

    Attributes:
        context: The chunk that makes the call.
        layer: What the plan says about the module.
        module: The module.
        forward: Its own forward.
        compiled: Whether that is compiled.
        args: The positional arguments, which are on `device` from `run_layer` on.
        kwargs: Likewise.
        stage: The stage whose turn the call needs, if it needs one.
        device: Where it runs.
        is_replay: Whether a checkpoint is running an earlier call again.
        seed: For the random numbers that it draws.
    """

    context: ChunkContext
    layer: Layer
    module: nn.Module
    forward: Callable[..., Any]
    compiled: bool
    args: Any
    kwargs: Any
    stage: int | None
    device: torch.device
    is_replay: bool
    seed: int | None = None


Proceed = Callable[[LayerCall], Any]


class LayerHook:
    """One thing that happens around layers. A chunk has its own hooks, and each overrides what it needs."""

    only_in_checkpoints = False  # whether layers outside the model's own checkpoints can skip this hook
    _overrides: list[str]

    def __init_subclass__(cls) -> None:
        cls._overrides = [
            name for name, value in vars(cls).items() if callable(value) and name in vars(LayerHook)
        ]

    def before_forward(self) -> None:
        """The chunk's forward pass begins."""

    def before_layer(self, call: LayerCall) -> None:
        """The chunk has come to a layer. It has not yet moved the arguments, or waited for the turn."""

    def before_turn(self) -> None:
        """The chunk is about to leave its stage, for a layer of this model or of a second one."""

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        """Run the layer, in its turn. `proceed(call)` runs the later hooks and then the layer itself."""
        return proceed(call)

    def before_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """A torch function is about to run while `AutoDeviceMode` is on."""

    def after_function(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """A torch function has run while `AutoDeviceMode` was on."""

    def before_own_linear(self, x: Tensor, weight: Tensor) -> None:
        """A linear layer is about to take a shortcut of ours, which no function mode sees."""

    def after_autograd_function(self, output: Any) -> None:
        """A custom autograd function has returned `output`, in a model that has a stage on an accelerator."""

    def after_module(self, output: Any) -> None:
        """A module that holds layers, such as the model itself, has returned `output`."""

    def after_forward(self) -> None:
        """The chunk's forward pass has ended, perhaps with an error."""

    def before_backward(self) -> None:
        """One of the chunk's backward turns begins."""

    def after_backward(self) -> None:
        """That turn has ended, perhaps with an error."""


class HookChain:
    """The methods of some hooks, ready to call. Those that a hook does not override are left out."""

    def __init__(self, hooks: Sequence[LayerHook]) -> None:
        self.before_forward: list[Callable[[], None]] = []
        self.before_layer: list[Callable[[LayerCall], None]] = []
        self.before_turn: list[Callable[[], None]] = []
        self.before_function: list[Callable[[Any, Any, Any], None]] = []
        self.after_function: list[Callable[[Any, Any, Any, Any], None]] = []
        self.before_own_linear: list[Callable[[Tensor, Tensor], None]] = []
        self.after_autograd_function: list[Callable[[Any], None]] = []
        self.after_module: list[Callable[[Any], None]] = []
        self.after_forward: list[Callable[[], None]] = []
        self.before_backward: list[Callable[[], None]] = []
        self.after_backward: list[Callable[[], None]] = []
        self.members = hooks
        self.run_layer: Proceed = _run_forward
        for hook in reversed(hooks):
            for name in hook._overrides:
                if name == "run_layer":
                    self.run_layer = partial(hook.run_layer, self.run_layer)
                else:
                    getattr(self, name).insert(0, getattr(hook, name))


def _run_forward(call: LayerCall) -> Any:
    if not call.layer.stages:
        return call.forward(*call.args, **call.kwargs)
    context = call.context
    outer, context.layer = context.layer, call.layer
    try:
        return call.forward(*call.args, **call.kwargs)
    finally:
        context.layer = outer


_NO_HOOKS = HookChain(())


class Host(NamedTuple):
    """A chunk whose loss calls a second model. Each stage of that model takes a turn of one of `stages`."""

    chunk: ChunkContext
    stages: Sequence[int]


class Anchor(NamedTuple):
    """A tensor from which the backward pass starts even if no gradient comes. Its values are not kept."""

    edge: GradientEdge
    zeros: Callable[[], Tensor]

    @classmethod
    def at(cls, x: Tensor) -> Anchor:
        return cls(get_gradient_edge(x), partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device))


class ChunkContext:
    """One chunk on its way through the model. It belongs to one thread at a time.

    Attributes:
        device: The device of the stage that the chunk is in.
        layer: The layer that it is inside, if any.
        cursor: Its place in the schedule. A direct call has none.
        activations: Its copies of tensors on other devices.
        hooks: Those that serve layers outside the model's own checkpoints.
        anchor: That of a slice, which owes gradients to the earlier ones whatever its own outputs get.
    """

    def __init__(
        self,
        config: StepConfig,
        observations: Observations,
        device: torch.device,
        cursor: ScheduleCursor | None = None,
        host: Host | None = None,
    ) -> None:
        self.config, self.observations, self.device, self.cursor = config, observations, device, cursor
        self._host = host
        self.activations = ActivationCache(config.links, config.parameters)
        self.layer: Layer | None = None
        self.anchor: Anchor | None = None
        self._last_layer: str | None = None
        self._calls: dict[Layer, int] = {}
        self._outside_checkpoints: object = None
        self._hook_list: Sequence[LayerHook] = ()
        self._all_hooks: HookChain | None = None
        self.hooks = _NO_HOOKS

    def set_hooks(self, hooks: Sequence[LayerHook]) -> None:
        """They are given once, before the forward pass."""
        self._hook_list = hooks
        if usual := [hook for hook in hooks if not hook.only_in_checkpoints]:
            self.hooks = HookChain(usual)

    def add_hook(self, hook: LayerHook) -> None:
        """One more, innermost, for the rest of a forward pass that has begun."""
        self._all_hooks = None
        self.set_hooks([*self._hook_list, hook])

    def all_hooks(self) -> HookChain:
        if self._all_hooks is None:
            self._all_hooks = HookChain(self._hook_list)
        return self._all_hooks

    def for_replay(self, device: torch.device) -> ChunkContext:
        """A context in which any thread may run one of this chunk's layers again, and leave no trace."""
        context = ChunkContext(self.config, Observations(attributes=self.observations.attributes), device)
        context._all_hooks = self.all_hooks()
        return context

    @contextmanager
    def entered(self, forward: bool = False, in_checkpoint: bool = False) -> Iterator[None]:
        """Make this the thread's context, for the whole forward pass if `forward`.

        `in_checkpoint` says that the block lies inside one of the model's own checkpoints.
        """
        outer, scope = thread.context, self._outside_checkpoints
        try:
            thread.context = self
            self._outside_checkpoints = None if in_checkpoint else _torch.autograd_scope()
            for before_forward in self.hooks.before_forward if forward else ():
                before_forward()
            # A backward pass that the model starts itself stays on this thread, which holds its generators.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            thread.context, self._outside_checkpoints = outer, scope
            for after_forward in self.hooks.after_forward if forward else ():
                after_forward()

    def next_stage(self, layer: Layer) -> int | None:
        """The stage whose turn this call of `layer` needs. An outer module mostly needs none."""
        if layer.is_outer:
            return layer.opens[1] if layer.opens and layer.opens[0] == self._last_layer else None
        self._last_layer = layer.name
        if len(layer.stages) == 1 or not self.config.takes_turns:
            return layer.stages[0]
        nth = self._calls[layer] = self._calls.get(layer, -1) + 1
        return layer.stages[nth % len(layer.stages)]

    def reach(self, call: LayerCall, transfers: Sequence[Transfer]) -> None:
        """Go to the call's device, and wait for its turn if it needs one."""
        self.device = call.device
        if self._host is not None and call.stage is not None:
            self._host.chunk.reach(replace(call, stage=self._host.stages[call.stage]), transfers)
        if self.cursor is None:
            if call.device.index is not None and not call.is_replay:
                torch.accelerator.set_device_index(call.device.index)  # as a turn does, for Triton
            return
        if call.stage is not None:
            for before_turn in self.hooks.before_turn if call.stage != self.cursor.stage else ():
                before_turn()
            self.cursor.reach(call.stage, transfers)
        elif call.is_replay:
            self.cursor.stop_if_cancelled()

    def begin_backward(self, device: torch.device) -> None:
        self.device = device
        for before_backward in self.hooks.before_backward:
            before_backward()

    def end_backward(self) -> None:
        for after_backward in self.hooks.after_backward:
            after_backward()

    def note_device_mode_needed(self) -> None:
        if self.layer is not None:
            self.observations.needs_device_mode[self.layer.name] = True

    def note_mixed_devices(self) -> None:
        """The device mode has had to act. If this is inside a checkpoint, it must be on for the replay."""
        self.observations.mixes_in_checkpoint |= self.notice_checkpoint()

    def in_checkpoint(self) -> bool:
        """Whether this is inside one of the model's own checkpoints or its replay.

        Any custom autograd function looks like a reentrant checkpoint.
        """
        return _torch.autograd_scope() != self._outside_checkpoints

    def notice_checkpoint(self) -> bool:
        """`in_checkpoint`, and if so, note that the chunk's backward pass must be ready for a replay."""
        if (scope := _torch.autograd_scope()) == self._outside_checkpoints:
            return False
        if not _torch.in_backward():
            # PyTorch's checkpoints are noted as they begin. Those of other libraries are autograd functions.
            self.note_checkpoint(restores_generators=scope[0] and _torch.in_foreign_checkpoint())
            self.observations.reentrant |= scope[0]
        return True

    def note_checkpoint(self, restores_generators: bool) -> None:
        if not _torch.in_backward():
            self.observations.checkpoints = True
            self.observations.restores_generators |= restores_generators

    @contextmanager
    def not_in_checkpoint(self) -> Iterator[None]:
        """Take the saved-tensor hooks and the backward pass that are active now to be no checkpoint's."""
        outer, self._outside_checkpoints = self._outside_checkpoints, _torch.autograd_scope()
        try:
            yield
        finally:
            self._outside_checkpoints = outer

    def close(self) -> None:
        """Free the copies and the hooks. The cursor stays, so that a running thread sees a cancellation."""
        self.activations.clear()
        self.anchor = None
        self._hook_list, self._all_hooks, self.hooks = (), None, _NO_HOOKS


class _Thread(threading.local):
    context: ChunkContext | None = None


thread = _Thread()
"""`thread.context` is the chunk that this thread is running. The model calls us without such an argument."""
