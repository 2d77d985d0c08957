"""A slice's attention to its past, which keeps nothing for the backward pass that grows with that past.

Left to itself, transformers would give `scaled_dot_product_attention` a dense mask and repeated keys. That
rules out flash attention, and every layer of every slice would save both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from pipehelper import _torch
from pipehelper.runtime.context import thread
from pipehelper.slices.masks import Band

Make = Callable[[], Tensor]


def attend(
    query: Tensor, key: Tensor, value: Tensor, band: Band, bias: Make, dropout: float, scale: float | None
) -> Tensor:
    """The queries are those of the last tokens. `bias` makes the band's."""
    key, value = key[..., band.start :, :], value[..., band.start :, :]
    groups = query.shape[-3] // key.shape[-3]
    sdpa = partial(scaled_dot_product_attention, query, dropout_p=dropout, scale=scale)
    if band.is_causal and query.shape[-2] == key.shape[-2]:
        return sdpa(key, value, is_causal=True, enable_gqa=groups > 1)
    if band.is_causal and _has_flash_kernel(query, key, value, dropout):
        from torch.nn.attention.bias import causal_lower_right  # it imports the compiler, which takes seconds

        return sdpa(key, value, causal_lower_right(query.shape[-2], key.shape[-2]), enable_gqa=groups > 1)
    repeats = 1 if query.is_cpu else groups  # CUDA's kernel for masks does not know grouped queries
    makers: list[Make] = [partial(_repeated, each.detach(), repeats) for each in (key, value)]
    operands = [_repeated(key, repeats), _repeated(value, repeats), bias()]
    with _remade_for_backward(operands, [*makers, bias]):
        return sdpa(*operands, enable_gqa=groups > repeats)


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    return query.is_cuda and can_use_flash_attention(
        SDPAParams(query, key, value, None, dropout, False, True)
    )


def _repeated(tensor: Tensor, times: int) -> Tensor:
    return tensor if times == 1 else tensor.repeat_interleave(times, -3)


@contextmanager
def _remade_for_backward(operands: Sequence[Tensor], makers: Sequence[Make]) -> Iterator[None]:
    """In this block, autograd saves how to make each of `operands` in the place of its values."""
    outer, context = _torch.saved_tensor_hooks(), thread.context
    if context is None or (outer is not None and _torch.is_checkpoints_hook(outer[0])):
        yield  # a checkpoint saves nothing anyway
        return
    pack_others, unpack_others = outer or (Tensor.detach, _unchanged)
    by_storage = dict(zip(map(_torch.storage_id, operands), makers, strict=True))

    def pack(tensor: Tensor) -> Any:
        if (make := by_storage.get(_torch.storage_id(tensor))) is None:
            return partial(unpack_others, pack_others(tensor))
        return partial(_view_of, make, tensor.shape, tensor.stride(), tensor.storage_offset())

    is_inside = context.in_checkpoint()
    with (
        torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()),
        nullcontext() if is_inside else context.not_in_checkpoint(),
    ):
        yield


def _view_of(make: Make, *layout: Any) -> Tensor:
    return make().as_strided(*layout)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor
