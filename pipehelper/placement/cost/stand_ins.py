"""Take the kernels that need real data out of a fake model, and put plain PyTorch in their place."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from pipehelper.placement.quantised import is_quantised, numel


def use_stand_ins(model: nn.Module, copies: Mapping[int, Any]) -> None:
    """Change only the fake copy of `model`. `copies` has the copy of each module, by the original's id."""
    for module in model.modules():
        own = vars(copies[id(module)]) if id(module) in copies else {}
        if "_use_kernels" in own:  # or else transformers would swap its kernels in again at `train()`
            own["_use_kernels"] = False
        if hasattr(type(module), "kernel_layer_name"):  # a kernel from the hub is the instance's forward
            own.pop("forward", None)
        for function in own.get("_kernel_funcs", {}).values():  # each is a module that is not registered
            vars(function).pop("forward", None)
        if own and isinstance(module, nn.Linear) and is_quantised(module.weight):
            own["forward"] = partial(_quantised_linear, copies[id(module)], numel(module.weight))


def _quantised_linear(layer: nn.Linear, weights: int, x: Tensor) -> Tensor:
    operand = x.to(getattr(layer, "compute_dtype", None) or x.dtype)
    output = _UnpackAndMultiply.apply(operand, layer.weight, (weights // x.shape[-1], x.shape[-1]))
    return (output if layer.bias is None else output + layer.bias).to(x.dtype)


class _UnpackAndMultiply(Function):
    """Each pass holds the weight at its full size for a moment, and nothing is kept between the two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.unpack = partial(packed.new_empty, shape)
        return functional.linear(x, ctx.unpack(dtype=x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.unpack(dtype=gradient.dtype), None, None
