"""Quantised weights: how many numbers they stand for, what memory they take, and where their scales are.

torchao's are tensor subclasses that hold their scales inside. Those of bitsandbytes are packed parameters,
whose scales are plain attributes of the parameter or of its layer, so PyTorch neither counts nor moves them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper._torch import inner_tensors

MOVABLE = ("bitsandbytes", "torchao")
"""The methods of Hugging Face whose weights we can move."""

_EXPECTED_BYTES = "_pipehelper_expected_bytes"


def expect_quantised(weight: Tensor, size: int) -> None:
    """Let a weight on the meta device count as the frozen one of `size` bytes that loading will make."""
    vars(weight.requires_grad_(False))[_EXPECTED_BYTES] = size


def is_quantised(tensor: Tensor) -> bool:
    """Whether it is quantised, or is expected to be."""
    if _EXPECTED_BYTES in vars(tensor) or getattr(tensor, "quant_state", None) is not None:
        return True
    return _is_int8(tensor) or any(
        one.element_size() < tensor.element_size() for one in inner_tensors(tensor)
    )


def numel(tensor: Tensor) -> int:
    """The number of weights, even if several are packed into each element."""
    shape = getattr(vars(tensor).get("quant_state"), "shape", None)
    return tensor.numel() if shape is None else math.prod(shape)


def nbytes(tensor: Tensor) -> int:
    """The memory that a tensor takes, with its scales."""
    if _EXPECTED_BYTES in vars(tensor):
        return vars(tensor)[_EXPECTED_BYTES]
    if inner := inner_tensors(tensor):
        return sum(map(nbytes, inner))
    if _is_int8(tensor):  # it has a float32 for each row, which its layer takes over at the first call
        return tensor.numel() + 4 * len(tensor)
    return tensor.numel() * tensor.element_size() + sum(table[name].nbytes for table, name in scales(tensor))


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """Those that hold its data and its scales."""
    if inner := inner_tensors(tensor):
        return [plain for one in inner for plain in plain_tensors(one)]
    return [tensor, *(table[name] for table, name in scales(tensor))]


def scales(holder: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a layer or a weight of bitsandbytes keeps its unregistered tensors: each table and key."""
    if is_bitsandbytes(holder):
        for name, value in list(vars(holder).items()):
            if isinstance(value, Tensor):
                yield vars(holder), name
            elif not isinstance(value, nn.Module):  # a weight refers back to its layer
                yield from scales(value)


def is_bitsandbytes(value: object) -> bool:
    """Whether its class comes from that package, which need not be installed."""
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(value).__mro__)


def is_immovable(module: nn.Module) -> bool:
    """Whether Hugging Face has quantised it by a method that may keep tensors where we cannot find them."""
    method = vars(module).get("quantization_method")
    return bool(vars(module).get("is_quantized")) and method not in MOVABLE


def _is_int8(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int8 and is_bitsandbytes(tensor) and "SCB" in vars(tensor)
