"""How many multiplications a torch function makes, by its shapes.

PyTorch's own counter is a dispatch mode. That would make compiled layers run eagerly and change some
kernels, and a step with a probe must give the same bits as one without.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "grouped_mm"}
_PRODUCTS_WITH_A_SUM = {"addmm", "baddbmm"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def multiplications(name: str, args: Any, operands: Sequence[Tensor], result: Any) -> float:
    """`operands` are the tensors among the arguments. A function that is bound by memory counts as 0."""
    if len(operands) < 2 or any(tensor.is_nested for tensor in operands):
        return 0
    try:
        return _count(name, args, operands, result)
    except (AttributeError, IndexError):  # a custom operator has the name of one of PyTorch's
        return 0


def _count(name: str, args: Any, operands: Sequence[Tensor], result: Any) -> float:
    first, second = operands[:2]
    if name.strip("_") in _PRODUCTS:
        return float(result.numel() * first.shape[-1])
    if name in _PRODUCTS_WITH_A_SUM:
        return float(result.numel() * second.shape[-1])
    if name in ("conv1d", "conv2d", "conv3d"):
        return float(result.numel() * math.prod(second.shape[1:]))
    if name.startswith("conv_transpose"):
        return first.numel() * math.prod(second.shape[1:])
    if name == "scaled_dot_product_attention":
        return 2 * first.numel() * second.shape[-2]
    if name == "multi_head_attention_forward":  # two projections of the queries, two of the keys, attention
        return 2 * (first.numel() + second.numel()) * first.shape[-1] + 2 * first.numel() * second.shape[0]
    if name in _RECURRENT:
        return math.prod(first.shape[:-1]) * sum(x.numel() for x in operands[1:] if x.dim() == 2)
    if name == "einsum" and isinstance(args[0], str) and len(operands) == 2:
        return _of_einsum(args[0], first, result)
    return 0


def _of_einsum(equation: str, first: Tensor, result: Tensor) -> float:
    """Each element of the result sums over the letters that the result lacks."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    before, _, after = inputs.partition(",")[0].partition("...")
    sizes = dict(zip(before, first.shape, strict=False))
    sizes |= zip(reversed(after), reversed(first.shape), strict=False)
    output = output or "".join(letter for letter in inputs if inputs.count(letter) == 1)
    return result.numel() * math.prod(size for letter, size in sizes.items() if letter not in output)
