"""BatchNorm's running statistics, moved once a step and by the whole batch, as on one device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pipehelper import _torch
from pipehelper.runtime.context import thread
from pipehelper.runtime.layers.forward import Forward
from pipehelper.runtime.layers.patches import as_called, origin
from pipehelper.runtime.layers.shortcuts import OwnMode


class Moments(NamedTuple):
    """What one call of a BatchNorm saw."""

    norm: Any
    size: int
    mean: Tensor
    variance: Tensor  # unbiased


def mixes_rows(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None


class BatchNormForward(Forward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        norm = self.module
        if is_dynamo_compiling() or (context := thread.context) is None or not context.config.is_cut:
            return self.inner(*args, **kwargs)
        if not (norm.training and norm.track_running_stats):
            return _with_contiguous_gradient(self.inner(*args, **kwargs))
        with _beneath_other_modes(caught := _CatchStatistics(norm)):
            output = self.inner(*args, **kwargs)
        if not _torch.in_backward():  # a recomputation has been counted already
            context.observations.moments += caught.moments
            if caught.counted and not caught.moments:  # it keeps its statistics in some other way
                norm.num_batches_tracked += 1
        return _with_contiguous_gradient(output)


def _beneath_other_modes(mode: OwnMode) -> AbstractContextManager[None]:
    """A user's function mode must be shown the real buffers and momentum, so ours comes after it."""
    modes, dispatch_modes = _torch.active_modes()
    # PyTorch insists that the mode of the default device is the lowest. Our others must see no write either.
    modes = sorted(
        [*modes, mode], key=lambda x: (type(x) is not _torch.DefaultDeviceMode, not isinstance(x, OwnMode))
    )
    return _torch.modes_replaced(modes, dispatch_modes)


def _with_contiguous_gradient(output: Any) -> Any:
    """The CPU's backward kernel misreads a channels-last gradient of one row (seen in torch 2.13)."""
    if isinstance(output, Tensor) and output.requires_grad and len(output) == 1:
        output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    return output


class _CatchStatistics(OwnMode):
    """Catches the update on its way to the buffers, so that a subclass's own forward runs as written."""

    def __init__(self, norm: Any) -> None:
        self.norm = norm
        self.moments: list[Moments] = []
        self.counted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        norm, kwargs = self.norm, kwargs or {}
        func = as_called(func, kwargs)
        is_batch_norm = origin(func) == ("torch.nn.functional", "batch_norm")
        if is_batch_norm and args[1] is norm.running_mean and kwargs["training"]:
            x, mean, variance = args[0], torch.zeros_like(args[1]), torch.zeros_like(args[2])
            self.moments.append(Moments(norm, x.numel() // x.shape[1], mean, variance))
            return func(x, mean, variance, **{**kwargs, "momentum": 1.0})
        if args and args[0] is norm.num_batches_tracked:
            if func in (Tensor.add_, Tensor.__iadd__):
                self.counted = True
                return args[0]
            if func is Tensor.__float__:  # for a cumulative average, whose factor is replaced above
                return 1.0
        return func(*args, **kwargs)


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
