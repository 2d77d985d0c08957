"""A function mode that brings together the operands of a call when they are on different devices.

It is on for the code outside the layers: embeddings, masks, head and loss. It costs some microseconds a
call, so it is off inside those layers that cannot need it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from pipehelper import _torch
from pipehelper.batch import leaves, map_tensors
from pipehelper.batch.containers import is_cache
from pipehelper.batch.tree import SCALARS
from pipehelper.placement.quantised import is_bitsandbytes
from pipehelper.runtime.context import ChunkContext, LayerCall, LayerHook, Proceed, thread
from pipehelper.runtime.layers.custom_functions import send_gradients_home
from pipehelper.runtime.layers.patches import as_called
from pipehelper.runtime.layers.shortcuts import OwnMode, in_users_function_mode
from pipehelper.runtime.memory.parameters import is_weight

# By name, so that each covers the function, the method and the operator.
_LEFT_ALONE = {"grad", "backward", "__set__", "is_set_to", "view_as", "expand_as", "reshape_as"}
_LEFT_ALONE |= {_torch.COMPARE_TYPES}
_HOST_INTEGERS = {_torch.PACK, _torch.UNPACK, "lstm", "gru", "rnn_tanh", "rnn_relu", "tensor_split"}
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__"}
_AUGMENTED |= {"__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_AUTOCAST_LOWERS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_AUTOCAST_LOWERS |= {"multi_head_attention_forward"}
_AUTOCAST_LOWERS |= {f"{op}{n}d" for op in ("conv", "conv_transpose") for n in (1, 2, 3)}
_HOLD_NO_TENSOR = SCALARS | {torch.dtype, torch.device, torch.Size}


class AutoDeviceMode(OwnMode):
    """It also gives autocast the step's copies of weights, and shows each call to the chunk's hooks."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        func = as_called(func, kwargs)
        if (context := thread.context) is None:
            return func(*args, **kwargs)
        for before_function in context.hooks.before_function:
            before_function(func, args, kwargs)
        result = _call(context, func, args, kwargs)
        for after_function in context.hooks.after_function:
            after_function(func, args, kwargs, result)
        return result


_MODE = AutoDeviceMode()


class auto_device:
    """A block with the mode on or off. Beneath the model's own mode it stays on, which is only slower."""

    __slots__ = ("_on", "_was_on")

    def __init__(self, on: bool) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._was_on = _switch(self._on)

    def __exit__(self, *_: object) -> None:
        if self._was_on != self._on:
            _switch(self._was_on)


def _switch(on: bool) -> bool:
    was_on = _torch.top_function_mode() is _MODE
    if on and not was_on:
        _torch.push_function_mode(_MODE)
    elif was_on and not on:
        _torch.pop_function_mode()
    return was_on


class DeviceModeInLayers(LayerHook):
    """Turns the mode on inside a layer, unless it is `self_contained` and has been seen to do without."""

    def __init__(
        self, self_contained: Container[str], needed: Mapping[str, bool], everywhere: bool = False
    ) -> None:
        self._self_contained, self._needed, self._everywhere = self_contained, needed, everywhere

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if call.layer.is_outer or call.compiled:
            return proceed(call)
        name, seen = call.layer.name, call.context.observations.needs_device_mode
        if self._may_need_it(call, self._needed.get(name) or seen.get(name, self._needed.get(name))):
            with auto_device(True):
                output = proceed(call)
            seen.setdefault(name, False)
            return output
        try:
            return proceed(call)
        except RuntimeError as error:
            if "same device" in str(error):
                call.context.observations.device_error = True
                error.add_note(
                    f"pipehelper: {name} got hold of another device's tensor in a way that could not be "
                    "foreseen. The next call will move it. To avoid this, pass it as an argument."
                )
            raise

    def _may_need_it(self, call: LayerCall, was_needed: bool | None) -> bool:
        config, layer = call.context.config, call.layer
        if self._everywhere or was_needed or (config.casts and layer.has_uncast_weights):
            return True
        if not config.moves:
            return False
        if was_needed is None or layer.name not in self._self_contained or call.device != layer.device:
            return True
        tensors = []
        for leaf in leaves((*call.args, *call.kwargs.values())):
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                if leaf.device != call.device and leaf.dim():
                    return True
            elif type(leaf) not in _HOLD_NO_TENSOR and not is_cache(type(leaf)):
                return True  # we move no tensors that such an object holds
        return call.context.activations.has_twins(tensors)  # the mode repeats a write to one on the other


def gather_for_functions() -> None:
    """From now on, the mode also covers autograd functions, whose kernels may read any operand's pointer."""
    _torch.intercept_functions(_apply_function)


def _apply_function(cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if (context := thread.context) is None or not context.config.moves:
        return apply(*args, **kwargs)
    gathers = _is_on() and not _is_exempt(cls, args)
    output = _apply_gathered(context, apply, args, kwargs) if gathers else apply(*args, **kwargs)
    for after_autograd_function in context.hooks.after_autograd_function:
        after_autograd_function(output)
    return output


def _apply_gathered(context: ChunkContext, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with auto_device(False):
        context.note_mixed_devices()  # if only to choose the current device
        operands = [x for x in operands_of(args, kwargs) if not _stays(x, "")]
        device = _device_for_function(context, operands)
        if moved := {id(x): context.activations.fetch(x, device) for x in operands if x.device != device}:
            context.note_device_mode_needed()
            args, kwargs = map_tensors(lambda x: moved.get(id(x), x), (args, kwargs))
    with torch.accelerator.device_index(device.index):  # Triton launches on the current device
        output = apply(*args, **kwargs)
    if moved:
        with auto_device(False):
            context.activations.synchronize()
    return output


def _is_on() -> bool:
    return _torch.are_function_modes_enabled() and _MODE in _torch.active_modes()[0]


def _is_exempt(cls: type, args: Any) -> bool:
    """Ours move tensors on purpose. One that is given code to run, as a checkpoint is, may span stages."""
    runs_code = (args and callable(args[0])) or any(isinstance(x, nn.Module) for x in args)
    # In torch 2.11 a checkpoint saves its inputs with a function, and its replay needs them where they were.
    return runs_code or cls.__module__.startswith(("pipehelper.", "torch.utils.checkpoint"))


def _device_for_function(context: ChunkContext, operands: Sequence[Tensor]) -> torch.device:
    # A packed weight cannot be copied, since its scales reach the function inside an object of their own.
    weights = (x if (base := _torch.base_of(x)) is None else base for x in operands)
    if (packed := next(filter(is_bitsandbytes, weights), None)) is not None:
        return packed.device
    # A fused head moves its input to its weight. But a tied one lies with the embedding, in another stage.
    if not operands or (any(x in context.config.shared for x in operands) and not context.in_checkpoint()):
        return context.device
    return _meeting_place(context, operands)


def operands_of(args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    return _tensors((*args, *kwargs.values()))


def _call(context: ChunkContext, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if func is torch.autograd.backward and _torch.in_backward() and kwargs.get("inputs") is None:
        return _nested_backward(args[0], kwargs)
    if name == "__get__" or name in _LEFT_ALONE:
        return func(*args, **kwargs)
    written = None
    if context.config.moves:
        if name == "to":
            return _to(context, args, kwargs)
        operands = operands_of(args, kwargs)
        written = _written(func, name, args, kwargs)
        if name == _torch.PACK and not args[1].is_cpu:  # the lengths must be on the host, and we moved them
            args = (args[0], args[1].cpu(), *args[2:])
            context.note_mixed_devices()
            context.note_device_mode_needed()
        if len(operands) > 1 and len({tensor.device for tensor in operands}) > 1:
            args, kwargs = _gather(context, name, operands, written, args, kwargs)
    if context.config.casts and name in _AUTOCAST_LOWERS and not _would_notice_a_copy(args, kwargs):
        args, kwargs = map_tensors(lambda tensor: _lower(context, tensor), (args, kwargs))
    if written is None:
        return func(*args, **kwargs)
    if not _torch.in_custom_function():  # a replay may have to repeat the write on a copy too
        context.note_mixed_devices()
    context.activations.before_write(written)
    result = func(*args, **kwargs)
    context.activations.synchronize()
    return result


def _nested_backward(roots: Sequence[Any], options: dict[str, Any]) -> None:
    """A reentrant checkpoint's own backward pass, with the mode on for the checkpoints inside that.

    PyTorch turns a mode off during a call that it shows to it, but it shows no call that has no tensors.
    """
    edges = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots]
    with auto_device(True):
        torch.autograd.backward(edges, **options)


def _gather(
    context: ChunkContext,
    name: str,
    operands: Sequence[Tensor],
    written: Tensor | None,
    args: Any,
    kwargs: Any,
) -> Any:
    """The arguments of a call, all on one device."""
    movable = [tensor for tensor in operands if not _stays(tensor, name)]
    if not movable:
        return args, kwargs
    context.note_mixed_devices()
    device = written.device if written is not None else _meeting_place(context, movable)
    moved = {
        id(tensor): context.activations.fetch(tensor, device) for tensor in movable if tensor.device != device
    }
    if moved:
        context.note_device_mode_needed()
        send_gradients_home(context.config)
    return map_tensors(lambda tensor: moved.get(id(tensor), tensor), (args, kwargs))


def _stays(tensor: Tensor, function: str) -> bool:
    if tensor.is_meta:
        return True
    is_scalar = tensor.dim() == 0 and not tensor.requires_grad
    return tensor.is_cpu and (is_scalar or (function in _HOST_INTEGERS and not tensor.is_floating_point()))


def _meeting_place(context: ChunkContext, operands: Sequence[Tensor]) -> torch.device:
    """Where an operation on tensors of several devices runs: on the device whose turn it is, if it can."""
    config, floating = context.config, [tensor for tensor in operands if tensor.is_floating_point()]
    # A checkpoint may replay it in another turn, and must make the same choice, so then the operands decide.
    by_turn = config.takes_turns and not context.in_checkpoint()
    if by_turn and any(tensor.device == context.device for tensor in floating):
        return context.device

    def rank(tensor: Tensor) -> tuple[bool, int]:
        # A step copies a weight once for all its chunks. A direct call would copy it each time.
        stays = is_weight(tensor) != config.takes_turns
        return stays, config.devices.index(tensor.device) if tensor.device in config.devices else -1

    return max(floating or operands, key=rank).device  # so indices go to their table


def _written(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The operand that a call overwrites. The others must come to it."""
    if name[-1:] == "_" and (name[-2:] != "__" or name == "__setitem__" or name in _AUGMENTED):
        target = args[:1]
    elif func is functional.batch_norm or (func is functional.embedding and kwargs.get("max_norm")):
        target = args[1:2]
    elif kwargs:
        target = args[:1] if kwargs.get("inplace") else (kwargs.get("out"), kwargs.get("running_mean"))
    else:
        return None
    return next(iter(_tensors(target)), None) if name != "requires_grad_" else None


def _to(context: ChunkContext, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A move that the model asks for itself goes over a link too: `.to` would stall both devices."""
    tensor = args[0]
    where = kwargs.get("device", args[1] if len(args) > 1 else None)
    where = where.device if isinstance(where, Tensor) else where
    is_real = not (tensor.is_meta or _torch.in_transform())
    if isinstance(where, torch.device) and where in context.config.devices and is_real:
        if tensor.device != where:
            context.note_mixed_devices()
            send_gradients_home(context.config)
        tensor = context.activations.fetch(tensor, where)
    return tensor.to(*args[1:], **kwargs)


def _would_notice_a_copy(args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the call goes on to a user's mode or tensor subclass, which must be shown the weight itself."""
    has_subclass = any(type(x) not in (Tensor, nn.Parameter) for x in operands_of(args, kwargs))
    return has_subclass or in_users_function_mode()


def _lower(context: ChunkContext, tensor: Tensor) -> Tensor:
    """The step's one low-precision copy of a weight that autocast is about to cast."""
    kind = tensor.device.type
    if tensor.dtype == torch.float32 and is_weight(tensor) and torch.is_autocast_enabled(kind):
        return context.config.parameters.get(tensor, tensor.device, torch.get_autocast_dtype(kind))
    return tensor


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The operands of a torch function, which nests them one list deep."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
