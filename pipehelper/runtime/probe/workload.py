"""How much work the layers really get, as one real call shows it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.placement import TokenCounter, Work, is_far_off
from pipehelper.placement.discover.layers import bulk, size
from pipehelper.runtime.context import LayerCall, LayerHook
from pipehelper.runtime.executor.timer import TurnTiming
from pipehelper.runtime.layers.device_mode import operands_of
from pipehelper.runtime.probe.operations import multiplications

_MOST_CORRECTIONS = 64
_LEAST_SEEN = 0.1  # of a layer's tokens times its matrices; with less, it has kernels that we cannot count


class Guess(NamedTuple):
    """What the default number of chunks for one batch was chosen by.

    Attributes:
        structure: Names the module that is called, and the tensors of the batch.
        work: The batch's tokens times the parameters of a mean layer, before any correction.
        chunks: The number that was chosen.
    """

    structure: str
    work: float
    chunks: int


class WorkMeter(LayerHook):
    """Watches one forward pass. It counts multiplications only where `AutoDeviceMode` is on."""

    def __init__(self) -> None:
        self._per_call: list[float] = []
        self._counted: defaultdict[str, float] = defaultdict(float)
        self._expected: defaultdict[str, float] = defaultdict(float)
        self._part = ""  # the code between two parts is charged to the first

    def before_layer(self, call: LayerCall) -> None:
        if call.is_replay:
            return
        self._part = call.layer.name
        self._counted[self._part] += 0  # it was reached, even if it multiplies nothing
        if call.layer.stages:
            # A layer takes its hidden states first. What follows may be a mask, or a table of positions.
            given = tensors((call.args, call.kwargs))
            hidden = [tensor for tensor in given if tensor.is_floating_point() and tensor.dim() > 1]
            tokens = TokenCounter(call.module).count(hidden[:1] or given)
            self._per_call.append(tokens * size(call.module))
            self._expected[self._part] += tokens * bulk([(self._part, call.module)])

    def after_function(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        if not _torch.in_backward():
            name = getattr(function, "__name__", "")
            self._counted[self._part] += multiplications(name, args, operands_of(args, kwargs), result)

    def before_own_linear(self, x: Tensor, weight: Tensor) -> None:
        if not _torch.in_backward():
            self._counted[self._part] += math.prod(x.shape[:-1]) * weight.numel()

    @property
    def layer_work(self) -> float:
        """The mean, over the calls of layers, of their tokens times their parameters.

        A layer may get its tokens inside an object that hides them. Its multiplications then tell more.
        """
        counted = sum(self._counted[name] for name in self._expected)
        return max(sum(self._per_call), counted) / max(1, len(self._per_call))

    def work(self, training: bool) -> Work | None:
        """None if some layer ran in a way that hides its work, as compiled code and custom kernels do."""
        if any(self._counted[name] < _LEAST_SEEN * expected for name, expected in self._expected.items()):
            return None
        return Work(dict(self._counted), training)


class Workloads:
    """What one pipeline knows of the size of its calls.

    Attributes:
        corrections: For each structure of batch that was measured, what its guessed work is multiplied by.
            That is exactly 1 unless the guess was far off, because a resumed run starts from the guess again.
        guess: That for the batch which was cut last, until the call that runs it takes it.
        work: What the latest probe counted, if it could.
        timings: Those of the turns of the first step that overlapped, until the balance has been judged.
        has_overlapped: Whether the chunks of any step have, so that the balance matters.
        is_reviewed: Whether the balance has been judged by `work`, which is done once.
    """

    def __init__(self) -> None:
        self.corrections: dict[str, float] = {}
        self.guess: Guess | None = None
        self.work: Work | None = None
        self.timings: Sequence[TurnTiming] = ()
        self.has_overlapped = self.is_reviewed = False

    def note_overlap(self, visits: Iterable[Sequence[int]], timings: Sequence[TurnTiming]) -> None:
        """Given the stages that each chunk of a step went through. If they differ, the probe misleads."""
        self.has_overlapped = True
        if not self.is_reviewed:
            self.timings = timings
            if len(set(map(tuple, visits))) > 1:
                self.work = None

    def take_guess(self) -> Guess | None:
        guess, self.guess = self.guess, None
        return guess

    def is_untested(self, guess: Guess) -> bool:
        return guess.structure not in self.corrections and len(self.corrections) < _MOST_CORRECTIONS

    def test(self, guess: Guess, work: float) -> None:
        """Compare a guess with the work that its batch turned out to be."""
        if work and guess.work and self.is_untested(guess):
            self.corrections[guess.structure] = work / guess.work if is_far_off(guess.work, work) else 1.0
