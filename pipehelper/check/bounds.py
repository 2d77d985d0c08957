"""Checking indexes before an accelerator uses them.

A batch may hold indexes of its own rows, such as a graph's edges or a contrastive loss's targets. In a trial
on some of the rows those are out of range, and on CUDA that error would end all use of the device.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper.loss.counts import holds_classes
from pipehelper.loss.tracing import ignored_by

_WITH_DIM_AND_INDEX = {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add"}
_WITH_DIM_AND_INDEX |= {"index_copy", "index_fill", "index_reduce"}


class CheckBounds(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not is_dynamo_compiling() and not _torch.in_transform():
            with _torch.no_function_modes():
                for index, size in _indexes(name, args, kwargs):
                    if index.numel() and not -size <= int(index.min()) <= int(index.max()) < size:
                        raise IndexError(f"{name} got an index that is out of range for a size of {size}.")
        return func(*args, **kwargs)


def _indexes(name: str, args: Any, kwargs: Any) -> Iterator[tuple[Tensor, int]]:
    """The call's tensors of indexes, each with the size of the dimension that it points into."""
    if name in ("cross_entropy", "nll_loss") and holds_classes(target := args[1]):
        yield target[target != ignored_by(kwargs)], args[0].shape[min(1, args[0].dim() - 1)]
    elif name == "embedding" and holds_classes(args[0]):
        yield args[0], len(args[1])
    elif name.removesuffix("_") in _WITH_DIM_AND_INDEX:
        given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
        if given["input"].dim():
            yield given["index"], given["input"].shape[given["dim"]]
    elif name in ("__getitem__", "__setitem__"):
        parts = [part for part in (args[1] if isinstance(args[1], tuple) else args[1:2]) if part is not None]
        for part, size in zip(parts, args[0].shape, strict=False):
            if part is Ellipsis or getattr(part, "dtype", None) in (torch.bool, torch.uint8):
                return  # it spans several dimensions, so the later parts point elsewhere
            if isinstance(part, Tensor):
                yield part, size
