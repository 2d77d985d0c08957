"""What a loss really scores, learnt from the target that `cross_entropy` receives.

Causal heads shift their labels, but not all do, and a loss may ignore any index. Weighing chunks by another
count than the one that their means are over gives a silently wrong gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipehelper import _torch
from pipehelper.batch.tree import Path
from pipehelper.batch.weights import Count, holds_classes

# Each with the position of its target. The last is new in torch 2.13.
CLASSIFICATION_LOSSES = {
    getattr(functional, name): position
    for name, position in [("cross_entropy", 1), ("nll_loss", 1), ("linear_cross_entropy", 2)]
    if hasattr(functional, name)
}
_REARRANGE = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "long"}
_REARRANGE |= {"pad", "__getitem__"}


@dataclass
class Scoring:
    """How a loss reads the batch."""

    labels: Count | None = None  # how it reads `labels`, if it does
    means: list[Count] = field(default_factory=list)  # what its means are over
    sums: list[Count] = field(default_factory=list)  # and its sums, which it may divide by that count
    ignored: set[int] = field(default_factory=set)  # the indexes that its losses ignore
    returns_sum: bool = False  # some loss function's sum is the loss itself
    divisor: float | None = None  # or what the scout's loss was that sum over
    outputs: frozenset[Path] = frozenset()  # where the model's output has its one cross-entropy
    undecided: bool = False  # the chunk had nothing to score, so it showed nothing
    opaque: bool = False  # some mean is over targets that it computes: they must be counted at each step


def ignored_by(options: Mapping[str, Any]) -> int:
    return -100 if (index := options.get("ignore_index")) is None else index


def denominator(target: Tensor, options: Mapping[str, Any]) -> Tensor | None:
    """What this call of a classification loss divides by, if it takes a mean over class indices."""
    if options.get("reduction", "mean") != "mean" or not holds_classes(target):
        return None
    scored = target != ignored_by(options)
    if (class_weights := options.get("weight")) is None:
        return scored.sum()
    return (class_weights.detach().to(target.device)[target * scored] * scored).sum()


class TargetTracer:
    """Follows one chunk's integer leaves to its loss.

    Equal values alone would prove nothing: a target that is masked by padding equals its source in a chunk
    that happens to have none.
    """

    def __init__(self, leaves: Sequence[tuple[Path, Any]], labels: Count | None) -> None:
        self.scoring = Scoring()
        self.reduced: dict[str, list[Tensor]] = {"sum": [], "mean": []}  # what loss functions returned
        self._leaves = {path: leaf for path, leaf in leaves if holds_classes(leaf) and leaf.dim()}
        self._labels = None if labels is None else labels.path
        self._origins: dict[int, tuple[Path, Tensor, int | None]] = {}
        for path, leaf in self._leaves.items():
            self._origins[id(leaf)] = path, leaf, _torch.version(leaf)

    def follow(self, func: Callable[..., Any], operands: Sequence[Tensor], result: Any) -> None:
        if len(operands) != 1 or getattr(func, "__name__", "") not in _REARRANGE:
            return
        if isinstance(result, Tensor) and (path := self._origin(operands[0])) is not None:
            self._origins[id(result)] = path, result, _torch.version(result)

    def saw_loss(self, target: Tensor, options: Mapping[str, Any]) -> None:
        if not holds_classes(target):
            return
        ignore_index = ignored_by(options)
        self.scoring.ignored.add(ignore_index)
        self.scoring.undecided = self._scores_nothing(ignore_index)
        count = self._explain(target, self._origin(target), ignore_index)
        if options.get("reduction", "mean") == "mean":
            if count is None or options.get("weight") is not None:
                self.scoring.opaque = True
            else:
                self.scoring.means.append(count)
        elif options.get("reduction") == "sum" and count is not None:
            self.scoring.sums.append(count)
        if self.scoring.labels is None:
            self.scoring.labels = self._explain(target, self._labels, ignore_index, loosely=True)

    def saw_result(self, loss: Tensor) -> None:
        """Note what `compute_loss` made of a sum."""
        sums = self.reduced["sum"]
        self.scoring.returns_sum = any(loss is total for total in sums)
        with _torch.no_function_modes():
            if len(sums) == 1 and (value := loss.item()):
                self.scoring.divisor = sums[0].item() / value

    def saw_outputs(self, leaves: Sequence[tuple[Path, Any]]) -> None:
        """Find the model's loss among its outputs, if it has one alone and we can count what it is over."""
        if len(means := self.reduced["mean"]) == 1 and (self.scoring.means or self.scoring.opaque):
            self.scoring.outputs = frozenset(path for path, leaf in leaves if leaf is means[0])

    def _scores_nothing(self, ignored: int) -> bool:
        return self._labels in self._leaves and not (self._leaves[self._labels] != ignored).any()

    def _origin(self, tensor: Tensor) -> Path | None:
        path, _, version = self._origins.get(id(tensor), (None, None, None))
        return path if version == _torch.version(tensor) else None

    def _explain(
        self, target: Tensor, path: Path | None, ignored: int, loosely: bool = False
    ) -> Count | None:
        """The count by which `target` is the leaf at `path`. `loosely` allows any order and packing."""
        if path is None or path not in self._leaves:
            return None
        leaf, target = self._leaves[path].cpu().long(), target.cpu().long().flatten()
        tail = leaf[..., 1:]
        layouts = [(leaf, False), (tail, True), (functional.pad(tail, (0, 1), value=ignored), True)]
        for layout, shifted in layouts:
            if torch.equal(layout.flatten(), target):
                return Count(path, shifted, ignored)
        for layout, shifted in layouts if loosely else ():
            if torch.equal(layout[layout != ignored].sort().values, target[target != ignored].sort().values):
                return Count(path, shifted, ignored)
        return None
