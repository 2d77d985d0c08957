"""Tensors on a device that can give up their memory and get it back, while autograd's graph holds them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.placement.streamed_memory import STAGING_BYTES

PIECE_BYTES = STAGING_BYTES  # an activation that shares the link waits for one piece at most
_SPARE = 16  # pinned pieces exceed their contents by one part in this many at most


class Mirror:
    """The storage of `tensor`, with its values on the host.

    Only the thread that computes allocates and evicts, so the memory always belongs to the compute stream.

    Attributes:
        is_resident: Whether it has its memory.
        is_saved: Whether the host has its values.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._storage = tensor.data, tensor.untyped_storage()  # `data` counts no writes
        self._size = self._storage.nbytes()
        self._pieces: list[Tensor] = []
        self.is_resident, self.is_saved = True, False

    @classmethod
    def of(cls, weight: Tensor, device: torch.device) -> tuple[Tensor, Mirror]:
        """A tensor like a host's `weight`, and its mirror. It has neither memory nor values yet."""
        weight = weight.data if _torch.is_dense(weight) else weight.data.contiguous()
        tensor = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=device)
        mirror = cls(tensor)
        mirror._pieces, mirror.is_saved = pieces_of(weight), True
        mirror.evict()
        return tensor, mirror

    def allocate(self) -> None:
        self._storage.resize_(self._size)
        self.is_resident = True

    def evict(self) -> None:
        if self.is_saved:
            self.is_resident = False
            self._storage.resize_(0)

    def upload(self) -> None:
        for on_device, on_host in self._pairs(self._pieces):
            on_device.copy_(on_host, non_blocking=True)

    def download(self) -> None:
        sizes = _powers_of_two(self._size, self._tensor.element_size())
        pieces = [pinned(size // self._tensor.element_size(), self._tensor.dtype) for size in sizes]
        for on_device, on_host in self._pairs(pieces):
            on_host.copy_(on_device, non_blocking=True)
        self._pieces, self.is_saved = pieces, True

    def _pairs(self, pieces: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        rest = self._tensor.as_strided((self._size // self._tensor.element_size(),), (1,), 0)
        for piece in pieces:
            yield rest[: len(piece)], piece[: len(rest)]
            rest = rest[len(piece) :]


def pieces_of(dense: Tensor) -> list[Tensor]:
    """Views of its elements, in the order in which they lie in memory."""
    return list(dense.as_strided((dense.numel(),), (1,)).split(PIECE_BYTES // dense.element_size()))


def pinned(count: int, dtype: torch.dtype) -> Tensor:
    """Where no more can be pinned, a copy blocks the thread that makes it, which is only slower."""
    try:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        return torch.empty(count, dtype=dtype, device="cpu")


def _powers_of_two(size: int, least: int) -> Iterator[int]:
    """Sizes that add up to a little over `size`. PyTorch would round any other pinned block up to one."""
    least = min(PIECE_BYTES, max(least, 1 << max(0, (size // _SPARE).bit_length() - 1)))
    while size > 0:
        yield (piece := min(PIECE_BYTES, max(least, 1 << (size.bit_length() - 1))))
        size -= piece
