"""The autograd nodes that add to each parameter's `.grad`, and the hooks that wait for a gradient there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pipehelper import _torch


def pin_accumulator(parameter: Tensor) -> Tensor:
    """An object that keeps the parameter's node alive from C++. Hold one before looking at the node.

    If only Python refers to such a node, an operator on its parameter waits for the interpreter lock while
    it holds the parameter's mutex (seen in torch 2.13). Two stages that share the parameter then deadlock.
    """
    with _torch.no_function_modes(), torch.enable_grad():
        return parameter.view_as(parameter)


@contextmanager
def accumulators_pinned(parameters: Iterable[Tensor]) -> Iterator[None]:
    """`pin_accumulator` for all of `parameters`, while the block lasts."""
    pins = [pin_accumulator(p) for p in parameters if p.requires_grad and p.layout is torch.strided]
    try:
        yield
    finally:
        pins.clear()


def can_bypass_autograd(parameter: Tensor) -> bool:
    """Whether the tensor itself allows its gradient to reach `.grad` by another way. See `Accumulator`."""
    return (
        parameter.requires_grad
        and parameter.is_leaf
        and not _torch.has_tensor_hooks(parameter)
        and parameter.grad_dtype == parameter.dtype
    )


class OwnHook:
    """A hook of the runtime's on such a node, which does not mind being bypassed."""


class Accumulator:
    """A view of the hooks on a parameter's node. It stays up to date for as long as the node lives."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._before, self._after = _torch.accumulator_hook_tables(parameter, OwnHook())

    def can_be_bypassed(self) -> bool:
        """Whether nobody could tell that a gradient reached `.grad` by another way.

        Ask when the gradient arises, since the loss may register a hook at any time before that.
        """
        if self._before or self._after:
            hooks = [*self._before.copy().values(), *self._after.copy().values()]
            if not all(isinstance(hook, OwnHook) for hook in hooks):
                return False
        return can_bypass_autograd(self.parameter)
