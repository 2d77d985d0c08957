"""Code outside the layers (embeddings, masks, head, loss), where tensors of two devices may meet.

A function mode brings them together. It costs some microseconds a call, so it is off inside every layer
that was not seen to need it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper.batch import map_tensors
from pipehelper.runtime.here import here
from pipehelper.runtime.loans import is_weight
from pipehelper.runtime.targets import CLASSIFICATION_LOSSES

if TYPE_CHECKING:
    from pipehelper.runtime.passage import Passage
    from pipehelper.runtime.porter import Porter

# By name, so that each covers the function, the method and the operator.
_LEFT_ALONE = {"grad", "backward", "__set__", "is_set_to", "view_as", "expand_as", "reshape_as"}
_LEFT_ALONE |= {_torch.COMPARE_TYPES}
_HOST_INTEGERS = {_torch.PACK, _torch.UNPACK, "lstm", "gru", "rnn_tanh", "rnn_relu", "tensor_split"}
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__"}
_AUGMENTED |= {"__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_AUTOCAST_LOWERS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_AUTOCAST_LOWERS |= {"multi_head_attention_forward"}
_AUTOCAST_LOWERS |= {f"{op}{n}d" for op in ("conv", "conv_transpose") for n in (1, 2, 3)}


class _Glue(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or (passage := here.passage) is None:
            return func(*args, **kwargs)
        if func in CLASSIFICATION_LOSSES:
            passage.saw_loss(args[CLASSIFICATION_LOSSES[func]], kwargs)
        if passage.scout is None:
            return _call(passage, func, args, kwargs)
        operands = _tensors((*args, *kwargs.values()))
        passage.scout.before_call(operands, passage.device)
        passage.notice_checkpoint()
        result = _call(passage, func, args, kwargs)
        passage.scout.after_call(func, args, operands, result)
        if isinstance(result, Tensor) and kwargs.get("reduction") in ("sum", "mean"):
            passage.scout.targets.reduced[kwargs["reduction"]].append(result)
        return result


GLUE = _Glue()


class Switched:
    """A block with the mode on or off. Beneath the model's own mode it stays on: slower, but right."""

    __slots__ = ("_on", "_was_on")

    def __init__(self, on: bool) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._was_on = _switch(self._on)

    def __exit__(self, *_: object) -> None:
        if self._was_on != self._on:
            _switch(self._was_on)


def _switch(on: bool) -> bool:
    was_on = _torch.top_function_mode() is GLUE
    if on and not was_on:
        _torch.push_function_mode(GLUE)
    elif was_on and not on:
        _torch.pop_function_mode()
    return was_on


def _call(passage: Passage, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__get__" or name in _LEFT_ALONE:
        return func(*args, **kwargs)
    if passage.porter is not None:
        if name == "to":
            return _to(passage, passage.porter, args, kwargs)
        operands = _tensors((*args, *kwargs.values()))
        written = _written(func, name, args, kwargs)
        if written is not None:
            passage.porter.before_write(written)
        if name == _torch.PACK and not args[1].is_cpu:  # lengths that we took off the host
            args = (args[0], args[1].cpu(), *args[2:])
            passage.used_glue()
        if len(operands) > 1 and len({tensor.device for tensor in operands}) > 1:
            args, kwargs = _gather(passage, passage.porter, name, operands, written, args, kwargs)
    if passage.shared.casts and name in _AUTOCAST_LOWERS:
        args, kwargs = map_tensors(lambda tensor: _lower(passage, tensor), (args, kwargs))
    return func(*args, **kwargs)


def _gather(
    passage: Passage,
    porter: Porter,
    name: str,
    operands: Sequence[Tensor],
    written: Tensor | None,
    args: Any,
    kwargs: Any,
) -> Any:
    """The arguments of a call, all on one device."""

    def stays(tensor: Tensor) -> bool:
        if tensor.is_meta:
            return True
        is_scalar = tensor.dim() == 0 and not tensor.requires_grad
        return tensor.is_cpu and (is_scalar or (name in _HOST_INTEGERS and not tensor.is_floating_point()))

    movable = [tensor for tensor in operands if not stays(tensor)]
    if not movable:
        return args, kwargs
    device = written.device if written is not None else _meeting_place(passage, movable)
    moved = {id(tensor): porter.fetch(tensor, device) for tensor in movable if tensor.device != device}
    if moved:
        passage.used_glue()
    return map_tensors(lambda tensor: moved.get(id(tensor), tensor), (args, kwargs))


def _meeting_place(passage: Passage, operands: Sequence[Tensor]) -> torch.device:
    """The device whose turn it is. Indices go to their table; without turns, all goes to the weight."""
    held = passage.device
    if passage.itinerary is not None and any(
        tensor.device == held and tensor.is_floating_point() for tensor in operands
    ):
        return held
    return max(operands, key=lambda t: (isinstance(t, nn.Parameter), t.device == held, not t.is_cpu)).device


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


def _to(passage: Passage, porter: Porter, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A move that the model asks for itself goes over a link too: `.to` would stall both devices."""
    tensor = args[0]
    where = kwargs.get("device", args[1] if len(args) > 1 else None)
    where = where.device if isinstance(where, Tensor) else where
    is_real = not (tensor.is_meta or _torch.in_transform())
    if isinstance(where, torch.device) and where in passage.wiring.devices and is_real:
        tensor = porter.fetch(tensor, where)
    return tensor.to(*args[1:], **kwargs)


def _lower(passage: Passage, tensor: Tensor) -> Tensor:
    """The step's one low-precision copy of a weight that autocast is about to cast."""
    kind = tensor.device.type
    if tensor.dtype == torch.float32 and is_weight(tensor) and torch.is_autocast_enabled(kind):
        return passage.shared.loans.borrow(tensor, tensor.device, torch.get_autocast_dtype(kind))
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
