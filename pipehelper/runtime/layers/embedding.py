"""Embeddings on the CPU, whose gradient can be added to the rows that were used.

Autograd makes a whole zeroed table for every chunk, and then adds all of it. For a large vocabulary that
costs a CPU as much as several layers. An accelerator does it quickly, and adds to rows in no fixed order.
"""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from pipehelper import _torch
from pipehelper.runtime.context import thread
from pipehelper.runtime.layers.forward import Forward
from pipehelper.runtime.layers.patches import origin, runs_as_written
from pipehelper.runtime.layers.shortcuts import in_users_function_mode, may_fuse
from pipehelper.runtime.memory.accumulators import Accumulator
from pipehelper.runtime.memory.gradients import store_for


def is_plain_embedding(module: nn.Module) -> bool:
    plain = "forward" not in vars(module) and type(module).forward is nn.Embedding.forward
    return plain and all(parameter.is_cpu for parameter in module.parameters())


class EmbeddingForward(Forward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (context := thread.context) is None or kwargs or len(args) != 1:
            return self.inner(*args, **kwargs)
        table, (indices,) = self.module, args
        weight = _torch.own_parameters(table).get("weight")
        if weight is None or weight not in context.config.fused or not torch.is_grad_enabled():
            return self.inner(indices)
        if not may_fuse(table, _is_plain_call(table)) or _torch.in_transform():
            return self.inner(indices)
        with _torch.no_function_modes():
            special = table.max_norm is not None or table.sparse or table.scale_grad_by_freq
            exact = weight.requires_grad and weight.dtype in (torch.float32, torch.float64)
            if exact and not special and type(indices) is Tensor and indices.is_cpu:
                accumulator = context.config.parameters.accumulator(weight, is_shared=False)
                return _lookup(indices, weight, accumulator, table.padding_idx)
        return self.inner(indices)


def _is_plain_call(table: nn.Module) -> bool:
    return (
        runs_as_written(table, ("torch.nn.modules.sparse", "Embedding.forward"))
        and origin(functional.embedding) == ("torch.nn.functional", "embedding")
        and type(torch.embedding) is BuiltinFunctionType
        and not in_users_function_mode()
    )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Tensor, weight: Tensor, accumulator: Accumulator, padding: int | None
    ) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.set_materialize_grads(False)
        ctx.accumulator, ctx.padding = accumulator, padding
        return functional.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None, None, None]:
        if gradient is None:
            return None, None, None, None
        weight, rows = ctx.accumulator.parameter, ctx.saved_tensors[0].reshape(-1).long()
        gradient = gradient.reshape(len(rows), weight.shape[1])
        if ctx.padding is not None:
            gradient = gradient.masked_fill((rows == ctx.padding).unsqueeze(1), 0)
        if (turn := store_for(ctx.accumulator)) is not None:
            turn.add_to_rows(weight, rows, gradient)
            return None, None, None, None
        return None, torch.zeros_like(weight).index_add(0, rows, gradient), None, None


_lookup = _torch.bare_apply(_Lookup)
