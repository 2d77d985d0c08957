"""The probe: one chunk goes through the model alone, and what it does is recorded.

It is no rehearsal, since its result counts. Only its forward pass runs early, so a step with a probe adds up
its gradients in the same order as one without.
"""

from __future__ import annotations

import cProfile
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper._warn import is_ours
from pipehelper.batch.tree import Path, named_leaves, tensors
from pipehelper.loss.tracing import LossInfo, LossTracer
from pipehelper.runtime.context import LayerCall, LayerHook, thread
from pipehelper.runtime.layers.device_mode import operands_of
from pipehelper.runtime.probe.reach import names_in

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # their last argument is batch_first


@dataclass(frozen=True)
class ProbeReport:
    """What only the probe finds out, because that takes a look at every torch function.

    Attributes:
        first_use: For each tensor of the batch, the device that uses it first.
        loss: How the loss reads the batch.
        auxiliary_loss: The name under which the model returns a load-balancing loss, if it does.
        cuts_sequences: Whether the dimension that was cut turned up as the length of a sequence.
        process_wide: The name of some state of PyTorch's that the call uses and that all threads share.
        names_in_code: All that the functions which it ran could name, if they were traced.
    """

    first_use: Mapping[Path, torch.device] = field(default_factory=dict)
    loss: LossInfo = field(default_factory=LossInfo)
    auxiliary_loss: str | None = None
    cuts_sequences: bool = False
    process_wide: str | None = None
    names_in_code: frozenset[str] | None = None


class ProbeRecorder(LayerHook):
    """With `traces_code`, it also finds out which Python functions run."""

    def __init__(self, batch: Any, rows: int, traces_code: bool) -> None:
        # A thread has room for one profiler, so the user's has priority.
        self._profiler = cProfile.Profile() if traces_code and sys.getprofile() is None else None
        self._rows = rows
        self._unused = {id(x): (path, x) for path, x in named_leaves(batch) if isinstance(x, Tensor)}
        self._tracer: LossTracer | None = LossTracer(batch)
        self._first_use: dict[Path, torch.device] = {}
        self._auxiliary_loss: str | None = None
        self._cuts_sequences = False
        self._process_wide: str | None = None

    def before_forward(self) -> None:
        if self._profiler is not None:
            try:
                self._profiler.enable()
            except ValueError:  # from Python 3.12 on, so has the whole process
                self._profiler = None

    def after_forward(self) -> None:
        if self._profiler is not None:
            self._profiler.disable()

    def before_layer(self, call: LayerCall) -> None:
        if call.layer.stages and not call.is_replay:
            self._saw_use(tensors((call.args, call.kwargs)), call.device)

    def after_function(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        if self._tracer is None or (context := thread.context) is None or _torch.in_backward():
            return
        # A checkpoint inside a layer may show nowhere else. Taking a kernel for one would cost overlap.
        if context.in_checkpoint() and (
            not _torch.in_custom_function() or any(map(_torch.may_replay, _torch.checkpoints().open[:1]))
        ):
            context.notice_checkpoint()
        operands = operands_of(args, kwargs)
        self._saw_use(operands, context.device)
        self._tracer.saw_function(function, args, kwargs, operands, result)
        name = getattr(function, "__name__", "")
        if name == "multi_head_attention_forward" or (name in _RECURRENT and args[-1] is False):
            x = args[0]
            self._cuts_sequences |= x.dim() == 3 and x.shape[0] == self._rows != x.shape[1]

    def after_module(self, output: Any) -> None:
        if isinstance(output, Mapping):
            for name, value in output.items():
                if str(name).endswith("aux_loss") and isinstance(value, Tensor):
                    self._auxiliary_loss = name

    def finish(self, output: Any, loss: Tensor | None) -> ProbeReport:
        """End the recording, given what the chunk's call returned."""
        tracer, self._tracer, self._unused = self._tracer, None, {}
        assert tracer is not None
        info = tracer.info_from_output(output) if loss is None else tracer.info_from_loss(loss)
        names = self._names_in_code()
        return ProbeReport(
            self._first_use, info, self._auxiliary_loss, self._cuts_sequences, self._process_wide, names
        )

    def _names_in_code(self) -> frozenset[str] | None:
        if self._profiler is None:
            return None
        ran = [entry.code for entry in self._profiler.getstats() if isinstance(entry.code, CodeType)]
        return frozenset(name for code in ran if not is_ours(code) for name in names_in(code))

    def _saw_use(self, operands: Iterable[Tensor], device: torch.device) -> None:
        self._process_wide = _torch.process_wide_block() or self._process_wide
        for operand in operands:
            if id(operand) in self._unused:
                self._first_use[self._unused.pop(id(operand))[0]] = device
