"""Tensors that share memory. Their copies must share it too, or a write to one would miss the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from pipehelper import _torch


def alias_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The distinct tensors, grouped so that those whose memory may overlap are together."""
    distinct = list({id(tensor): tensor for tensor in tensors}.values())
    if len(distinct) == 1:
        return [distinct]
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in distinct:
        key = (_torch.storage_id(tensor), tensor.dtype) if is_plain(tensor) else id(tensor)
        by_storage.setdefault(key, []).append(tensor)
    groups: list[list[Tensor]] = []
    for sharing in by_storage.values():
        if len(sharing) == 1:
            groups.append(sharing)
            continue
        end = 0
        for tensor in sorted(sharing, key=Tensor.storage_offset):
            if tensor.storage_offset() >= end:
                groups.append([])
            groups[-1].append(tensor)
            end = max(end, _end(tensor))
    return groups


def has_gaps(tensor: Tensor) -> bool:
    """Whether it spans more memory than it has elements, as a column of a matrix does."""
    if not is_plain(tensor) or tensor.is_contiguous() or 0 in tensor.stride():
        return False
    return _end(tensor) - _start(tensor) > tensor.numel()


def clone_group(group: Sequence[Tensor]) -> list[Tensor]:
    """Copies that have the strides of the originals, and overlap as they do."""
    if len(group) == 1 and (not is_plain(group[0]) or group[0].is_contiguous()):
        return [group[0].clone()]
    start = min(map(_start, group))
    source = max(group, key=lambda tensor: tensor.requires_grad)
    span = source.as_strided((max(map(_end, group)) - start,), (1,), start).clone()
    return views_like(group, span, start)


def common_base(group: Sequence[Tensor]) -> Tensor | None:
    """A tensor that holds all of `group`, and can take their gradients in their place."""
    bases = [tensor if (base := _torch.base_of(tensor)) is None else base for tensor in group]
    base = max(bases, key=lambda tensor: (tensor.requires_grad, tensor.numel()))
    if isinstance(base, nn.Parameter) or base.dtype != group[0].dtype or not _torch.is_dense(base):
        return None
    for tensor, its_base in zip(group, bases, strict=True):
        if _start(tensor) < _start(base) or _end(tensor) > _end(base):
            return None
        # The gradient will go straight to the base, past anybody who is waiting for it at the view.
        is_awaited = tensor.is_leaf or tensor.retains_grad or _torch.has_tensor_hooks(tensor)
        if tensor is not base and tensor.requires_grad and (its_base is not base or is_awaited):
            return None
    return base


def views_like(group: Sequence[Tensor], copy: Tensor, start: int) -> list[Tensor]:
    """Views of `copy`, which holds the memory of `group` from the offset `start` on."""
    detached = copy.detach() if copy.requires_grad else copy
    return [
        (copy if t.requires_grad else detached).as_strided(t.shape, t.stride(), _start(t) - start)
        for t in group
    ]


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage, offset and strides say where all its values are."""
    is_strided = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_strided and tensor.numel() > 0 and not (tensor.is_conj() or _torch.is_transformed(tensor))


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset())


def _end(tensor: Tensor) -> int:
    return (
        _start(tensor)
        + 1
        + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    )
