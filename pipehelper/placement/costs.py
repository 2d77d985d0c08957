"""What each part costs one chunk, and a guess at it from the weights alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from pipehelper.placement.parts import Part

WORTH_DEFERRING = 1 << 15
"""The automatic schedule puts off the gradient of a weight only if it has this many elements."""

_LOOK_UPS = (nn.Embedding, nn.EmbeddingBag)
_SHRINKING = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool2d)
_GROWING = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Cost:
    """The work and the memory of one chunk in one part, and in the code from there to the next part.

    Attributes:
        forward: The work of the forward pass.
        input: The work of the gradient that earlier parts wait for.
        weight: The work of the gradients of its weights.
        kept: The bytes that stay from its forward to its backward.
        working: The most bytes that it needs for a moment, beyond what is kept.
        received: The bytes of the arguments that were made just before it. They count as its own.
        shared: The bytes of its older arguments, such as masks, which a stage that begins here must copy.
        deferred: The bytes that stay from its input gradient to its weight gradient, if that is put off.
        slight: The part of `deferred` that is for weights smaller than `WORTH_DEFERRING`.
        retained: The bytes that it passes on and also keeps, and so has twice if a stage ends with it.
        cached: The bytes that it adds to a key-value cache, which lasts until the forward pass ends.
        casts: The bytes of autocast's copies of its weights.
    """

    forward: float = 0.0
    input: float = 0.0
    weight: float = 0.0
    kept: int = 0
    working: int = 0
    received: int = 0
    shared: int = 0
    deferred: int = 0
    slight: int = 0
    retained: int = 0
    cached: int = 0
    casts: int = 0

    @property
    def work(self) -> float:
        return self.forward + self.input + self.weight

    def paid(self, recomputed: bool, automatic: bool) -> Cost:
        """The cost as a step will pay it, given whether the part is recomputed and the schedule is "auto"."""
        cost = replace(self, deferred=self.deferred - automatic * self.slight)
        if not recomputed or not self.input + self.weight:
            return replace(cost, cached=0)  # what it keeps includes the cache
        working = self.working + self.kept - self.received
        return replace(cost, input=self.input + self.forward, kept=self.received, working=working, retained=0)


def estimate(parts: Sequence[Part], training: bool) -> list[Cost]:
    """Guess the work without an example: each weight is used once per position. Activations stay unknown."""
    costs = []
    positions, behind_trainable = 1.0, False
    for part in parts:
        modules = list(part.module.modules()) if part.module is not None else []
        positions *= _rescaling(modules)
        weights = [
            weight
            for module in modules
            if not isinstance(module, _LOOK_UPS)
            for weight in module.parameters(recurse=False)
        ]
        forward = positions * sum(weight.numel() for weight in weights)
        learnt = positions * sum(weight.numel() for weight in weights if weight.requires_grad)
        behind_trainable |= any(tensor.requires_grad for tensor in part.tensors)
        costs.append(Cost(forward, forward * behind_trainable, learnt) if training else Cost(forward))
    return costs


def _rescaling(modules: Sequence[nn.Module]) -> float:
    """By how much strides change the number of positions. A shortcut repeats its block's, so take one."""

    def stride(kinds: tuple[type[nn.Module], ...]) -> int:
        return max((_volume(module) for module in modules if isinstance(module, kinds)), default=1)

    return stride(_GROWING) / stride(_SHRINKING)


def _volume(module: nn.Module) -> int:
    stride = vars(module)["stride"]
    if isinstance(stride, int):  # pooling keeps it as given
        return stride ** (
            3 if isinstance(module, nn.MaxPool3d) else 1 if isinstance(module, nn.MaxPool1d) else 2
        )
    return math.prod(stride)
