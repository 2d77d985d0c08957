"""What each part costs one chunk."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

_SMALL, _LOW_RANK, _SKINNY = 1 << 15, 64, 32


def is_adapter(weight: Tensor) -> bool:
    """Whether it has the shape of a low-rank factor. Launching its product costs more than computing it."""
    return min(weight.shape) <= _LOW_RANK and max(weight.shape) >= _SKINNY * min(weight.shape)


def is_worth_deferring(weight: Tensor) -> bool:
    """Whether the automatic schedule may put off its gradient, which takes some Python for each call."""
    return weight.numel() >= _SMALL and not is_adapter(weight)


@dataclass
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
        slight: The part of `deferred` that the automatic schedule does not put off after all.
        retained: The bytes that it passes on and also keeps, and so has twice if a stage ends with it.
        cached: The bytes that it adds to a key-value cache, which lasts until the forward pass ends.
        casts: The bytes of autocast's copies of its weights.
        stored: Where the memory is that of a slice, the bytes of its keys and values. `kept` omits them.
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
    stored: int = 0

    @property
    def work(self) -> float:
        return self.forward + self.input + self.weight

    def effective(self, recomputed: bool) -> Cost:
        """The cost in a real step, given whether the part runs again instead of keeping anything."""
        if not recomputed or not self.input + self.weight:
            return replace(self, cached=0)  # `kept` already includes the cache, which must not count twice
        working = self.working + self.kept - self.received
        return replace(self, input=self.input + self.forward, kept=self.received, working=working, retained=0)
