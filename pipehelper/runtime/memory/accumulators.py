"""The autograd nodes that add to each parameter's `.grad`, and the hooks that wait for a gradient there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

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
    """A view of the hooks on a parameter's node. It stays up to date for as long as the node lives.

    Once we have looked at a node's hooks, the node takes the interpreter lock whenever it runs. So a node
    that does not exist yet is looked at only after some hook has been registered, unless `is_shared` says
    that another thread may be running it by then.
    """

    def __init__(self, parameter: Tensor, is_shared: bool, pins: list[Tensor]) -> None:
        """It adds the node's pin to `pins`, which must last until no chunk is running."""
        self.parameter = parameter
        self._registered = _torch.hooks_registered()
        looks_now = is_shared or _torch.may_have_accumulator(parameter)
        pins.append(pin_accumulator(parameter))
        self._tables = self._look() if looks_now else None

    def can_be_bypassed(self) -> bool:
        """Whether nobody could tell that a gradient reached `.grad` by another way.

        Ask when the gradient arises, since the loss may register a hook at any time before that.
        """
        if not can_bypass_autograd(self.parameter):
            return False
        if self._tables is None:
            if self._registered == _torch.hooks_registered():
                return True
            self._tables = self._look()
        # Another chunk may be adding a hook, and without a GIL only a plain dict is read at once.
        return all(isinstance(hook, OwnHook) for table in self._tables for hook in list(dict.values(table)))

    def _look(self) -> list[dict[int, Any]]:
        return _torch.accumulator_hook_tables(self.parameter, OwnHook())
