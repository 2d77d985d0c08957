"""The way of a streamed weight's gradient, from its twin to its `.grad` on the host."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipehelper.runtime.offload.mirrors import PIECE_BYTES, pieces_of, pinned


@dataclass
class Gradient:
    weight: nn.Parameter
    value: Tensor

    def download(self) -> None:
        """For a transfer's thread. It frees the device's copy, and does not touch `.grad`.

        If a backward pass fails, the caller may clear the gradients while this is still running.
        """
        source, target = self.value, torch.empty_like(self.value, device="cpu")
        staging = pinned(min(source.numel(), PIECE_BYTES // source.element_size()), source.dtype)
        for on_device, on_host in zip(pieces_of(source), pieces_of(target), strict=True):
            staged = staging[: len(on_device)].copy_(on_device, non_blocking=True)
            torch.accelerator.current_stream(source.device).synchronize()
            on_host.copy_(staged)
        self.value = target

    def accumulate(self) -> None:
        """Autograd calls the hooks, and locks out a loss that uses the weight on the host."""
        with torch.enable_grad():
            view = self.weight.view_as(self.weight)
        assert view.grad_fn is not None
        # Autograd would copy a gradient to which anything else still refers, as an argument would.
        view.grad_fn.register_hook(lambda *_: (vars(self).pop("value"),))
        view.backward(view.new_zeros(()).expand_as(view))
