"""What libraries of kernels assume, and a pipeline's threads would break."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch import tensors

_MOST_SHAPES = 4  # such as those of training and evaluation, each with a short last batch


def lock_autotuners() -> None:
    """From now on, one thread at a time runs each of Triton's autotuned kernels, if Triton is in use.

    An autotuner keeps a call's arguments on itself, and any call that ends clears them.
    """
    tuner = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
    if tuner is not None and not hasattr(tuner.run, "is_locked"):
        tuner.run = _locked(tuner.run)


def _locked(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def locked_run(tuner: object, /, *args: Any, **kwargs: Any) -> Any:
        with vars(tuner).setdefault("_pipehelper_lock", threading.RLock()):
            return run(tuner, *args, **kwargs)

    vars(locked_run)["is_locked"] = True
    return locked_run


class BatchShapes:
    """Whether the shapes of a pipeline's batches keep changing, as they do with dynamic padding."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def vary(self, chunks: list[Any]) -> bool:
        """With these chunks counted in. Their rows are left out, since those take few values."""
        for chunk in chunks if len(self._seen) <= _MOST_SHAPES else ():
            self._seen.add(frozenset(map(_shape_of_a_row, tensors(chunk))))
        return len(self._seen) > _MOST_SHAPES


def _shape_of_a_row(tensor: Tensor) -> Hashable:
    return None if tensor.is_nested else tensor.shape[1:]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each shape on each thread, which takes far longer than the attention itself."""
    cuda = torch.backends.cuda
    has_other_fast_kernel = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    if not (cuda.cudnn_sdp_enabled() and has_other_fast_kernel):
        yield
        return
    try:
        cuda.enable_cudnn_sdp(False)
        yield
    finally:
        cuda.enable_cudnn_sdp(True)
