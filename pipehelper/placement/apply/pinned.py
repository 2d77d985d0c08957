"""Move the host's weights into pinned memory, from which a device can read them while it computes.

PyTorch rounds each pinned block up to a power of two, which could nearly double the memory. So the weights
are packed into slabs of such sizes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

_WASTE = 0.1  # the most that the slabs may exceed their contents by
_ALIGNMENT = 16  # enough for every dtype
_DOUBLINGS = 5  # a slab of 16 times its largest tensor can always be filled well enough, if there are enough


def pin(tensors: Iterable[Tensor]) -> None:
    """Give plain tensors pinned memory in place, one slab at a time. What cannot be pinned stays as it is."""
    aliases: dict[Hashable, dict[Tensor, None]] = {}
    for tensor in tensors:
        if tensor.device.type == "cpu" and tensor.layout is torch.strided and tensor.numel():
            key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            aliases.setdefault(key, {})[tensor] = None
    waiting: dict[int, list[list[Tensor]]] = {}
    for first, *rest in aliases.values():
        if not first.is_pinned():
            waiting.setdefault(first.nbytes, []).append([first, *rest])
    for capacity, sizes in slabs([size for size, groups in waiting.items() for _ in groups]):
        try:
            slab = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
        except RuntimeError:  # the backend pins nothing, or the system allows no more
            return
        start = 0
        for size in sizes:
            # A slice is a storage of its own, so `torch.save` and safetensors see no sharing.
            _move_into(slab[start : start + size], waiting[size].pop())
            start += _padded(size)


def _move_into(storage: torch.UntypedStorage, aliases: Sequence[Tensor]) -> None:
    old = aliases[0].data
    strides = torch.empty_like(old, device="meta").stride()
    new = torch.empty(0, dtype=old.dtype, device="cpu").set_(storage, 0, old.shape, strides).copy_(old)
    for tensor in aliases:
        tensor.data = new


def slabs(sizes: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
    """Each slab's capacity, and the sizes that go in it. Those that would waste too much are left out."""
    left, spare = Counter(sizes), 0.0
    while left:
        largest = max(left)
        least = 1 << (_padded(largest) - 1).bit_length()
        trials = [(least << power, _fill(least << power, left)) for power in range(_DOUBLINGS)]
        gains = [(1 + _WASTE) * sum(contents) - capacity for capacity, contents in trials]
        # Prefer the smallest slab that is full enough. Failing that, spend what the earlier ones have saved.
        best = next((index for index, gain in enumerate(gains) if gain >= 0), gains.index(max(gains)))
        if spare + gains[best] >= 0:
            spare += gains[best]
            left -= Counter(trials[best][1])
            yield trials[best]
        else:
            spare += _WASTE * largest
            left -= Counter([largest])


def _fill(room: int, left: Counter[int]) -> list[int]:
    contents: list[int] = []
    for size in sorted(left, reverse=True):
        count = min(left[size], room // _padded(size))
        contents += [size] * count
        room -= count * _padded(size)
    return contents


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
