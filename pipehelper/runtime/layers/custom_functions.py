"""Autograd functions whose inputs lie on several devices, such as a fused loss over a tied head's weight.

A function mode is not shown `apply`, but only the operators in `forward`. It brings their operands together,
so `backward` returns gradients on that device, and autograd wants each on the device of its input.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.runtime.config import StepConfig
from pipehelper.runtime.memory.accumulators import Accumulator


def send_gradients_home(config: StepConfig) -> None:
    """If this is the `forward` of an autograd function, see to it that its gradients find their inputs."""
    node = _torch.running_function() if _torch.in_custom_function() else None
    if node is not None and (name := _torch.backward_method(node)) not in vars(node):
        vars(node)[name] = _Backward(node, name, config)


class _Backward:
    """It is an attribute of one call's node, and takes the place of the method that autograd calls."""

    def __init__(self, node: object, name: str, config: StepConfig) -> None:
        self._node, self._method = weakref.ref(node), getattr(type(node), name)
        self._links, self._parameters = config.links, config.parameters
        self._homes = list(map(self._home_of, _torch.homes_of_inputs(node)))

    def _home_of(self, x: Tensor | torch.device | None) -> Accumulator | torch.device | None:
        if not isinstance(x, Tensor):
            return x
        is_weight = isinstance(x, nn.Parameter) and x.layout is torch.strided
        return self._parameters.accumulator(x) if is_weight else x.device

    def __call__(self, *args: Any) -> Any:
        gradients = self._method(self._node(), *args)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        with _torch.no_function_modes():
            return *map(self._sent, gradients, self._homes), *gradients[len(self._homes) :]

    def _sent(self, gradient: Any, home: Accumulator | torch.device | None) -> Any:
        if home is None or not isinstance(gradient, Tensor):
            return gradient
        if not isinstance(home, Accumulator):
            return self._links.move(gradient, home)
        if gradient.shape != home.parameter.shape:  # autograd will sum it to size, or object
            return self._links.move(gradient, home.parameter.device)
        return self._parameters.deliver(gradient, home)
