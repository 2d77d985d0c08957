"""A trainer's `bf16` and `fp16`: autocast inside the model, and float32 outside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import convert_to_fp32  # type: ignore[import-untyped]

from pipehelper.pipeline import Pipeline


class MixedPrecision:
    """accelerate wraps `forward` for good, in one autocast whose cache all threads would share."""

    def __init__(self, pipeline: Pipeline, accelerator: Any) -> None:
        self._model, self._kinds = pipeline.model, {device.type for device in pipeline.plan.devices}
        self._installation = pipeline._engine.installation
        dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16}
        self._dtype = dtypes.get(accelerator.mixed_precision) if accelerator.native_amp else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """In this block, the model's calls have mixed precision."""
        self._installation.refresh()  # the trainer may have given the model another forward, such as Liger's
        if self._dtype is None or self._model.forward is self:
            yield
            return
        self.__wrapped__, self._model.forward = self._model.forward, self
        try:
            yield
        finally:
            self._model.forward = self.__wrapped__

    def around_step(self) -> ExitStack:
        """A pipeline that is called under autocast casts each weight once, rather than once a chunk."""
        return self._autocast(True)

    def around_chunk(self) -> ExitStack:
        """Undoes `around_step` for the trainer's own code."""
        return self._autocast(False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._autocast(True):
            return convert_to_fp32(self.__wrapped__(*args, **kwargs))

    def _autocast(self, enabled: bool) -> ExitStack:
        stack = ExitStack()
        for kind in self._kinds if self._dtype is not None else ():
            stack.enter_context(torch.autocast(kind, self._dtype, enabled, cache_enabled=False))
        return stack
