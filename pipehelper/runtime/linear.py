"""Plain linear layers, whose weight gradient can be added in place, and later than the input gradient.

Zero-bubble schedules need that split. Every other kind of layer computes both at once, and stays right.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from pipehelper import _torch
from pipehelper.placement.cost.costs import WORTH_DEFERRING
from pipehelper.runtime.forwards import Forward
from pipehelper.runtime.gradients import Gradients, can_bypass_autograd
from pipehelper.runtime.here import here
from pipehelper.runtime.loans import Loans


def worth_fusing(weights: Mapping[Tensor, int | None], schedule: str) -> dict[Tensor, int | None]:
    """Those of `weights` to treat so. A small one costs more in Python than it saves, unless asked for."""
    least = 0 if schedule in ("zb-h1", "zb-v", "v-half") else WORTH_DEFERRING
    return {
        weight: home
        for weight, home in weights.items()
        if weight.numel() >= least
        and can_bypass_autograd(weight)
        and weight.is_floating_point()
        and weight.is_contiguous()
    }


def is_plain_linear(module: nn.Module) -> bool:
    """`nn.Linear` or transformers' `Conv1D`, with the `forward` that it came with."""
    return "forward" not in vars(module) and (type(module).forward is nn.Linear.forward or _is_conv1d(module))


def _is_conv1d(module: nn.Module) -> bool:
    forward = type(module).forward
    return (forward.__module__, forward.__qualname__) == ("transformers.pytorch_utils", "Conv1D.forward")


class LinearForward(Forward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.transposed = _is_conv1d(module)  # its weight is (in, out)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (passage := here.passage) is None:
            return self.inner(*args, **kwargs)
        if passage.dice is not None:
            passage.notice_checkpoint()  # one inside a layer, that the scout's chunk did without
        if not passage.shared.handles_linears:
            return self.inner(*args, **kwargs)
        parameters = _torch.own_parameters(self.module)
        weight, bias = parameters.get("weight"), parameters.get("bias", _COMPUTED)
        plain = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
        if not plain or len(args) != 1 or type(x := args[0]) is not Tensor or _torch.in_transform():
            return self.inner(*args, **kwargs)

        assert weight is not None
        with _torch.no_function_modes():
            device, dtype = x.device, weight.dtype
            cast = torch.is_autocast_enabled(device.type) and dtype in _CASTABLE and x.dtype in _CASTABLE
            fused = weight in passage.shared.fused and weight.requires_grad and torch.is_grad_enabled()
            if (cast or fused) and device in (weight.device, passage.device) and _is_dense(x):
                if cast:
                    dtype = torch.get_autocast_dtype(device.type)
                    x = x.to(dtype)
                loans = passage.shared.loans
                if bias is not None:
                    bias = loans.borrow(bias, device, dtype if cast else None)
                if fused:
                    return _linear(x, weight, bias, loans, dtype, self.transposed)
                value = loans.borrow(weight, device, dtype)
                return functional.linear(x, value.t() if self.transposed else value, bias)
        return self.inner(x)


_COMPUTED: Any = object()  # a parametrized bias is not among the module's parameters
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


@dataclass(slots=True)
class _Product:
    """A weight gradient not yet computed: `left.T @ right`, once both are flattened to matrices."""

    weight: Tensor
    x: Tensor
    gradient: Tensor
    transposed: bool
    version: int | None

    def factors(self) -> tuple[Tensor, Tensor]:
        x, gradient = self.x.reshape(-1, self.x.shape[-1]), self.gradient.reshape(-1, self.gradient.shape[-1])
        return (x.t(), gradient) if self.transposed else (gradient.t(), x)


@dataclass(slots=True)
class Account:
    """Where one backward turn puts the weight gradients that bypass autograd."""

    gradients: Gradients
    worker: int
    defers: bool
    _pending: list[_Product] = field(default_factory=list)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        self.gradients.add(parameter, self.worker, gradient)

    def charge(self, product: _Product) -> None:
        if self.defers:
            self._pending.append(product)
        else:
            self.gradients.add_product(product.weight, self.worker, *product.factors())

    def seal(self) -> bool:
        """End the turn, and say whether anything was put off."""
        for product in self._pending:
            if _torch.version(product.gradient) != product.version:
                raise RuntimeError(
                    "A backward function changed a gradient in place that a linear layer still needs for its "
                    'deferred weight gradient. Clone it there, or use schedule="1f1b".'
                )
            product.gradient = product.gradient.data
        for product in self._pending:
            # Whoever else holds this memory, such as a `.grad` that took it over, may yet write to it.
            if not _torch.owns_its_memory(product.gradient):
                product.gradient = product.gradient.clone()
        return bool(self._pending)

    @torch.no_grad()
    def pay(self, stop_if_cancelled: Callable[[], None]) -> None:
        """Compute what was put off, freeing each activation as soon as it has served."""
        self.defers = False
        self._pending.reverse()
        while self._pending:
            stop_if_cancelled()
            self.charge(self._pending.pop())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loans: Loans,
        dtype: torch.dtype,
        transposed: bool,
    ) -> Tensor:
        value = loans.value(weight, x.device, dtype)
        ctx.save_for_backward(x, value)
        ctx.set_materialize_grads(False)
        ctx.details = weight, loans, transposed
        # Detached, because a view made inside a function may not be written in place afterwards.
        return functional.linear(x, value.t() if transposed else value, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 6
        (x, value), (weight, loans, transposed) = ctx.saved_tensors, ctx.details
        for_x = for_weight = for_bias = None
        with _torch.no_function_modes():
            if torch.is_grad_enabled():  # create_graph: the result must depend on the parameter itself
                value = loans.borrow(weight, value.device, value.dtype)
            gradient = gradient.contiguous()
            if ctx.needs_input_grad[0]:
                for_x = gradient.matmul(value.t() if transposed else value)
            if ctx.needs_input_grad[2]:
                for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
            product = _Product(weight, x, gradient, transposed, _torch.version(gradient))
            if here.passage is not None and (account := here.passage.account()) is not None:
                account.charge(product)
            else:
                for_weight = loans.send_home(torch.mm(*product.factors()), weight)
        return for_x, for_weight, for_bias, None, None, None


_linear = _torch.bare_apply(_Linear)
