"""Gradients that the runtime adds up by itself during a step, and hands to `.grad` at the end.

Each worker has buffers of its own, which only the holder of its turn touches. So there is no lock, no race
with autograd's own accumulation into `.grad`, and the order of additions is the schedule's.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.links import Links


def can_bypass_autograd(parameter: Tensor) -> bool:
    """Whether nobody could tell that the gradient reached `.grad` by another way."""
    return (
        parameter.requires_grad
        and parameter.is_leaf
        and not _torch.has_hooks(parameter)
        and parameter.grad_dtype == parameter.dtype
    )


class Gradients:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._buffers: dict[Tensor, dict[tuple[int, torch.device], Tensor]] = {}

    def adopt(self, homes: Iterable[tuple[Tensor, int]]) -> None:
        """Use each parameter's `.grad` as the buffer of its worker, so that accumulating costs no memory."""
        for parameter, worker in homes:
            if parameter.grad is not None and parameter.grad.layout is torch.strided:
                self._buffers[parameter] = {(worker, parameter.device): parameter.grad}
                parameter.grad = None

    def add(self, parameter: Tensor, worker: int, gradient: Tensor) -> None:
        buffers = self._buffers.setdefault(parameter, {})
        device = gradient.device
        if (buffer := buffers.get((worker, device))) is None:
            buffers[worker, device] = torch.empty_like(parameter, device=device).copy_(gradient)
        else:
            buffer.add_(gradient)

    def add_product(self, parameter: Tensor, worker: int, left: Tensor, right: Tensor) -> None:
        """Add `left @ right`, without a temporary of the weight's size where the dtypes allow."""
        buffers = self._buffers.setdefault(parameter, {})
        if (buffer := buffers.get((worker, left.device))) is None:
            buffers[worker, left.device] = torch.mm(left, right).to(parameter.dtype)
        elif buffer.dtype == left.dtype:
            buffer.addmm_(left, right)
        else:
            buffer.add_(torch.mm(left, right))

    def add_to_rows(self, parameter: Tensor, worker: int, rows: Tensor, gradient: Tensor) -> None:
        buffers = self._buffers.setdefault(parameter, {})
        if (worker, gradient.device) not in buffers:
            buffers[worker, gradient.device] = torch.zeros_like(parameter)
        buffers[worker, gradient.device].index_add_(0, rows, gradient)

    def parts(self, parameter: Tensor) -> list[Tensor]:
        """The tensors whose sum is the parameter's gradient so far."""
        buffers = self._buffers.get(parameter, {})
        parts = [buffers[key] for key in sorted(buffers, key=lambda key: (key[0], str(key[1])))]
        return parts if parameter.grad is None else [parameter.grad, *parts]

    @torch.no_grad()
    def settle(self) -> None:
        """Leave everything in `.grad`. What was adopted comes first: it must survive a failing copy."""
        for parameter in sorted(self._buffers, key=lambda p: any(d != p.device for _, d in self._buffers[p])):
            parts = sorted(self.parts(parameter), key=lambda part: part.layout is not torch.strided)
            del self._buffers[parameter]
            if parts:
                parameter.grad = total = self._links.move(parts.pop(0), parameter.device)
            while parts:
                total.add_(self._links.move(parts.pop(0), parameter.device))
