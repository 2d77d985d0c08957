"""Writes to tensors that no version counter shows, such as those through `.data` or by native kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch

SMALL = 1 << 18  # elements; a tensor up to this size is cheap to copy and compare

_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__"}
_OPERATORS |= {"__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
_KEEP_CONTENTS = {"requires_grad_", "share_memory_", "detach_"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def written_by(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The operands whose memory a torch function overwrites, as a function mode sees the call."""
    name = getattr(function, "__name__", "")
    targets = [kwargs.get("out")]
    if declared := _torch.operator_arguments(function):
        given = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
        targets += [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    elif name in ("embedding", "embedding_bag"):
        targets += args[1:2] if kwargs.get("max_norm") is not None else ()
    elif name in ("batch_norm", "instance_norm"):
        if kwargs.get("training") or kwargs.get("use_input_stats"):
            targets += [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    elif name in _OPERATORS or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__"):
        targets += () if name in _KEEP_CONTENTS else args[:1] or [kwargs.get("tensor")]
    nested = (target if isinstance(target, list | tuple) else (target,) for target in targets)
    return [tensor for group in nested for tensor in group if isinstance(tensor, Tensor)]


def memory_of(tensor: Tensor) -> int | None:
    """Equal for tensors that lie in one storage. It is None for those that have no plain memory."""
    with _torch.no_function_modes():
        if nn.parameter.is_lazy(tensor) or _torch.is_transformed(tensor):
            return None
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        is_odd = is_wrapper or tensor.is_meta or tensor.is_nested or tensor.is_quantized
        return None if is_odd or tensor.layout is not torch.strided else _torch.storage_id(tensor)


def have_same_contents(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself. It waits for their device."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if one.is_floating_point():
        one, other = (tensor.view(_INTEGERS[tensor.element_size()]) for tensor in (one, other))
    return torch.equal(one, other)
