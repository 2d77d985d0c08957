"""Plain linear layers, whose weight gradient can be added in place, and later than the input gradient.

Zero-bubble schedules need that split. Every other kind of layer computes both at once, and stays right.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from pipehelper import _torch
from pipehelper.placement.cost.costs import is_adapter, is_worth_deferring
from pipehelper.runtime.context import thread
from pipehelper.runtime.layers.forward import Forward
from pipehelper.runtime.layers.patches import runs_as_written
from pipehelper.runtime.layers.shortcuts import in_users_function_mode, may_fuse
from pipehelper.runtime.memory.accumulators import Accumulator, can_bypass_autograd
from pipehelper.runtime.memory.gradients import LinearGradient, store_for
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.schedules.traits import traits

_LINEAR = "torch.nn.modules.linear", "Linear.forward"
_CONV1D = "transformers.pytorch_utils", "Conv1D.forward"


def worth_fusing(weights: Mapping[Tensor, int | None], schedule: str) -> dict[Tensor, int | None]:
    """Those of `weights` to fuse. A small one costs more in Python than it saves, unless it is deferred."""
    defers_all = traits(schedule).splits_backward
    return {
        weight: home
        for weight, home in weights.items()
        if type(weight) is nn.Parameter
        and (defers_all or is_worth_deferring(weight))
        and can_bypass_autograd(weight)
        and weight.is_floating_point()
        and weight.is_contiguous()
    }


def is_plain_linear(module: nn.Module) -> bool:
    """`nn.Linear` or transformers' `Conv1D`, with no `forward` of its own. Each call looks for patches."""
    return "forward" not in vars(module) and (type(module).forward is nn.Linear.forward or _is_conv1d(module))


def _is_conv1d(module: nn.Module) -> bool:
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return (owner.__module__, f"{owner.__qualname__}.forward") == _CONV1D


class LinearForward(Forward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.transposed = _is_conv1d(module)  # its weight is (in, out)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (context := thread.context) is None:
            return self.inner(*args, **kwargs)
        # Hooks that act in the backward pass must know of a checkpoint inside a layer that the probe missed.
        if context.hooks.before_backward:
            context.notice_checkpoint()
        config = context.config
        if not (config.casts or config.fused):
            return self.inner(*args, **kwargs)
        module = self.module
        parameters = _torch.own_parameters(module)
        weight, bias = parameters.get("weight"), parameters.get("bias", _COMPUTED)
        plain = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
        if not plain or kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or _torch.in_transform():
            return self.inner(*args, **kwargs)

        assert weight is not None
        with _torch.no_function_modes():
            device, dtype = x.device, weight.dtype
            cast = torch.is_autocast_enabled(device.type) and dtype in _CASTABLE and x.dtype in _CASTABLE
            fused = weight in config.fused and weight.requires_grad and torch.is_grad_enabled()
            # One copy for the whole step saves nothing where it would need no cast, or only a tiny one.
            is_cheap = dtype == torch.get_autocast_dtype(device.type) or is_adapter(weight)
            wants_copy = cast and not (is_cheap and device == weight.device)
            is_plain = (fused or wants_copy) and self._is_plain_call(module)
            fused = fused and may_fuse(module, is_plain)
            # The weight comes to the input where the device mode would bring it there too.
            stays = device in (weight.device, context.device) or (
                config.takes_turns and context.in_checkpoint()
            )
            if ((cast and is_plain) or fused) and stays and _is_dense(x):
                for before_own_linear in context.hooks.before_own_linear:
                    before_own_linear(x, weight)
                if cast:
                    dtype = torch.get_autocast_dtype(device.type)
                    x = x.to(dtype)
                store = config.parameters
                if bias is not None:
                    bias = store.get(bias, device, dtype if cast else None)
                if fused:
                    accumulator = store.accumulator(weight, is_shared=device != weight.device)
                    return _linear(x, weight, bias, accumulator, store, dtype, self.transposed)
                value = store.get(weight, device, dtype)
                return functional.linear(x, value.t() if self.transposed else value, bias)
        return self.inner(x)

    def _is_plain_call(self, module: nn.Module) -> bool:
        return (
            runs_as_written(module, _CONV1D if self.transposed else _LINEAR)
            and type(functional.linear) is BuiltinFunctionType
            and (not self.transposed or type(torch.addmm) is BuiltinFunctionType)
            and not in_users_function_mode()
        )


_COMPUTED: Any = object()  # a parametrized bias is not among the module's parameters
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        accumulator: Accumulator,
        store: ParameterStore,
        dtype: torch.dtype,
        transposed: bool,
    ) -> Tensor:
        value = store.value(weight, x.device, dtype)
        ctx.save_for_backward(x, value)
        ctx.set_materialize_grads(False)
        ctx.details = accumulator, store, transposed
        # Detached, because a view made inside a function may not be written in place afterwards.
        return functional.linear(x, value.t() if transposed else value, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 7
        (x, value), (accumulator, store, transposed) = ctx.saved_tensors, ctx.details
        weight = accumulator.parameter
        for_x = for_weight = for_bias = None
        with _torch.no_function_modes():
            if torch.is_grad_enabled():  # create_graph: the result must depend on the parameter itself
                value = store.get(weight, value.device, value.dtype)
            gradient = gradient.contiguous()
            if ctx.needs_input_grad[0]:
                for_x = gradient.matmul(value.t() if transposed else value)
            if ctx.needs_input_grad[2]:
                for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
            product = LinearGradient(weight, x, gradient, transposed, _torch.version(gradient))
            if (turn := store_for(accumulator)) is not None:
                turn.put(product)
            else:
                for_weight = store.send_home(torch.mm(*product.factors()), weight)
        return for_x, for_weight, for_bias, None, None, None, None


_linear = _torch.bare_apply(_Linear)
