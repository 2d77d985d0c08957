"""BatchNorm's running statistics, moved once a step and by the whole batch, as on one device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from pipehelper import _torch
from pipehelper.runtime.forwards import Forward
from pipehelper.runtime.here import here


class Moments(NamedTuple):
    """What one call of a BatchNorm saw."""

    norm: Any
    size: int
    mean: Tensor
    variance: Tensor  # unbiased


def is_plain_batch_norm(module: nn.Module) -> bool:
    return "forward" not in vars(module) and type(module).forward is _torch.BatchNorm.forward


def mixes_rows(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None


class BatchNormForward(Forward):
    def __call__(self, /, input: Tensor) -> Any:
        norm = self.module
        if is_compiling() or (passage := here.passage) is None or passage.moments is None:
            return self.inner(input)
        if not (norm.training and norm.track_running_stats):
            return self.inner(input)
        _torch.check_input_dim(norm, input)
        mean, variance = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
        output = functional.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
        if not _torch.in_backward():  # a recomputation has been counted already
            passage.moments.append(Moments(norm, input.numel() // input.shape[1], mean, variance))
        return output


@torch.no_grad()
def update_running_statistics(chunks: Iterable[Sequence[Moments]]) -> None:
    """One update for each call that a whole batch would have made."""
    calls: dict[tuple[nn.Module, int], list[Moments]] = {}
    for seen in chunks:
        nth: Counter[nn.Module] = Counter()
        for moments in seen:
            calls.setdefault((moments.norm, nth[moments.norm]), []).append(moments)
            nth[moments.norm] += 1
    for parts in calls.values():
        _update(parts[0].norm, parts)


def _update(norm: Any, parts: Sequence[Moments]) -> None:
    wide = torch.promote_types(norm.running_mean.dtype, torch.float32)
    means = torch.stack([part.mean for part in parts]).to(wide)
    variances = torch.stack([part.variance for part in parts]).to(wide)
    total = sum(part.size for part in parts)
    sizes = torch.tensor([[part.size] for part in parts], dtype=wide, device="cpu")
    sizes = sizes.to(means.device, non_blocking=True)
    mean = (sizes * means).sum(0) / total
    variance = ((sizes - 1) * variances + sizes * (means - mean).square()).sum(0) / (total - 1)
    norm.num_batches_tracked += 1
    momentum = 1 / norm.num_batches_tracked.to(wide) if norm.momentum is None else norm.momentum
    # Through `.data`, like the native kernel: an earlier call's graph may have saved these buffers.
    norm.running_mean.data.add_((mean - norm.running_mean) * momentum)
    norm.running_var.data.add_((variance - norm.running_var) * momentum)
