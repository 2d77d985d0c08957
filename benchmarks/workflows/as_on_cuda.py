"""Makes TRL's trainers do on virtual devices what they do on CUDA, which they know only by its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from accelerate.state import AcceleratorState
from torch import Tensor
from trl.kernels import chunked_logprob


@contextmanager
def trainers_as_on_cuda(first: torch.device) -> Iterator[None]:
    """Without Triton, TRL's head would take dozens of kernels for one, and would not wait for its mask."""
    kernels = {
        "_use_triton": _is_virtual,
        "_forward_kernel": _TileKernel("trl::fold_tile", writes_tile=False),
        "_backward_kernel": _TileKernel("trl::tile_gradient", writes_tile=True),
        "_addmm_fp32": _addmm_fp32,
    }
    try:
        with (
            mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(first)),
            mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True),
            mock.patch("trl.trainer.utils._use_triton", _is_virtual),
            mock.patch.multiple(chunked_logprob, **kernels),
            mock.patch.object(chunked_logprob, "triton", SimpleNamespace(cdiv=_no_grid), create=True),
        ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # or later trainers would keep the device


def _is_virtual(device: torch.device) -> bool:
    return device.type == "vdev"


def _no_grid(*_: int) -> None:
    pass


def _addmm_fp32(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.ops.vdev.launch.default("aten::addmm", [total, left, right], [total])


class _TileKernel:
    """A Triton kernel that passes once over a tile of logits. Its grid is ignored."""

    def __init__(self, name: str, writes_tile: bool) -> None:
        self._name, self._writes_tile = name, writes_tile

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._launch

    def _launch(
        self, tile: Tensor, stride: int, targets: Tensor, totals: Tensor, *_: object, **__: object
    ) -> None:
        written = torch.empty_like(tile) if self._writes_tile else totals  # the same tensor would count once
        torch.ops.vdev.launch.default(self._name, [tile, targets], [written])
