"""Embeddings on the CPU, whose gradient can be added to the rows that were used.

Autograd makes a whole zeroed table for every chunk, and then adds all of it. For a large vocabulary that
costs a CPU as much as several layers. An accelerator does it quickly, and adds to rows in no fixed order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from pipehelper import _torch
from pipehelper.runtime.context import thread
from pipehelper.runtime.layers.forward import Forward
from pipehelper.runtime.memory.gradients import current_store


def is_plain_embedding(module: nn.Module) -> bool:
    plain = "forward" not in vars(module) and type(module).forward is nn.Embedding.forward
    return plain and all(parameter.is_cpu for parameter in module.parameters())


class EmbeddingForward(Forward):
    def __call__(self, /, input: Tensor) -> Any:
        if is_dynamo_compiling() or (context := thread.context) is None:
            return self.inner(input)
        table = self.module
        weight = _torch.own_parameters(table).get("weight")
        if weight is None or weight not in context.config.fused or not torch.is_grad_enabled():
            return self.inner(input)
        with _torch.no_function_modes():
            special = table.max_norm is not None or table.sparse or table.scale_grad_by_freq
            exact = weight.requires_grad and weight.dtype in (torch.float32, torch.float64)
            if exact and not special and type(input) is Tensor and input.is_cpu and not _torch.in_transform():
                return _lookup(input, weight, table.padding_idx)
        return self.inner(input)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.padding = weight, padding
        return functional.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None, None]:
        if gradient is None:
            return None, None, None
        rows = ctx.saved_tensors[0].reshape(-1).long()
        gradient = gradient.reshape(len(rows), ctx.weight.shape[1])
        if ctx.padding is not None:
            gradient = gradient.masked_fill((rows == ctx.padding).unsqueeze(1), 0)
        if (turn := current_store()) is not None:
            turn.add_to_rows(ctx.weight, rows, gradient)
            return None, None, None
        return None, torch.zeros_like(ctx.weight).index_add(0, rows, gradient), None


_lookup = _torch.bare_apply(_Lookup)
