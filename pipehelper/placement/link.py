"""Predict how far the link to the host slows a step that streams weights."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LINK_RATE, COMPUTE_RATE = 25e9, 165e12
"""In bytes and operations a second, where none are given: PCIe 4.0 x16, and an RTX 4090 in 16 bits."""

HIDDEN = 0.95
"""The share of the full speed at which the link counts as hidden. A step's first upload never is."""

# Two significant digits, up to a billion.
_TOKENS = sorted({digits * 10**power for power in range(8) for digits in range(1, 101)})


class Visit(NamedTuple):
    """All chunks' forward pass through one stage, or their backward pass. `work` and `inputs` are per token.

    Attributes:
        worker: The stage's.
        work: In floating-point operations.
        weights: The bytes to upload before it.
        gradients: The bytes to download after it.
        inputs: The bytes kept for recompute, which a forward pass downloads and a backward pass uploads.
        is_backward: Which of the two it is.
    """

    worker: int
    work: float
    weights: int
    gradients: int
    inputs: float
    is_backward: bool


@dataclass(frozen=True)
class StreamedStep:
    """A simulation in which each device has a link of its own, which copies both ways at once.

    Attributes:
        visits: In a chunk's order.
        chunks: The number in a step.
        link: Its bytes a second.
        compute: The operations a second of the fastest device.
    """

    visits: Sequence[Visit]
    chunks: int
    link: float
    compute: float

    def seconds(self, tokens: float, is_link_free: bool = False) -> float:
        """The time of a step of so many tokens, without the optimizer's."""
        link = math.inf if is_link_free else self.link
        workers = 1 + max(visit.worker for visit in self.visits)
        began, ended = [0.0] * workers, [0.0] * workers
        # When each device's last two downloads end. It has buffers for two, so a third waits for the first.
        downloads = [(0.0, 0.0)] * workers
        first = last = 0.0  # when the first chunk and the last one left the visit before
        for worker, work, weights, gradients, inputs, is_backward in self.visits:
            parked, each = tokens * inputs, tokens * work / self.compute / self.chunks
            # The upload starts with the device's visit before, whose start has freed a buffer.
            uploaded = began[worker] + (weights + parked * is_backward) / link
            older, newer = downloads[worker]
            began[worker] = max(first, ended[worker], uploaded, older)
            first = began[worker] + each
            ended[worker] = last = max(began[worker] + each * self.chunks, last + each)
            downloads[worker] = newer, max(newer, last) + (gradients if is_backward else parked) / link
        return max(newer for _, newer in downloads)

    def share(self, tokens: float) -> float:
        """Its speed, where that of the same step with every weight resident is 1."""
        return self.seconds(tokens, is_link_free=True) / self.seconds(tokens)

    def tokens_to_hide(self) -> int | None:
        """The smallest step that hides the link. There is none if the parked inputs alone fill it."""
        index = bisect_left(_TOKENS, True, key=lambda tokens: self.share(tokens) >= HIDDEN)
        return _TOKENS[index] if index < len(_TOKENS) else None

    def describe(self, tokens: float) -> str:
        """What to expect of a step of so many tokens, or of any step if that is 0."""
        rates = (
            f"Simulated at {self.link / 1e9:.3g} GB/s to each device and {self.compute / 1e12:.3g} TFLOP/s"
        )
        enough = self.tokens_to_hide()
        need = (
            f"no step is large enough to reach {HIDDEN:.0%}"
            if enough is None
            else f"a step needs {enough:,} tokens to hide the link, that is, to reach {HIDDEN:.0%}"
        )
        if not tokens:
            return f"{rates}, {need} of the speed with unlimited memory."
        return (
            f"{rates}, a step of {tokens:,.0f} tokens takes {self.seconds(tokens):.3g} s, which is "
            f"{math.floor(100 * self.share(tokens))}% of the speed with unlimited memory; {need}."
        )
