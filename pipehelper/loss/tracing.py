"""What a loss really scores, learnt from the target that `cross_entropy` receives.

Causal heads shift their labels, but not all do, and a loss may ignore any index. Weighing chunks by another
count than the one that their means are over gives a silently wrong gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipehelper import _torch
from pipehelper.batch.tree import Path, named_leaves
from pipehelper.loss.counts import Count, find_labels, holds_classes

# Each with the position of its target. The last is new in torch 2.13.
CLASSIFICATION_LOSSES = {
    getattr(functional, name): position
    for name, position in [("cross_entropy", 1), ("nll_loss", 1), ("linear_cross_entropy", 2)]
    if hasattr(functional, name)
}
_REARRANGE = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "long"}
_REARRANGE |= {"pad", "__getitem__"}
_USUALLY_IGNORED = -100


@dataclass(frozen=True)
class LossInfo:
    """How a loss reads the batch.

    Attributes:
        labels: How it reads `labels`, if it does.
        means: What its means are over.
        sums: What its sums are over. It may divide them by that count itself.
        ignored: The indexes that its losses ignore.
        returns_sum: Whether some loss function's sum is the loss itself.
        divisor: Or else what that sum was divided by, in the chunk that was traced.
        outputs: Where the model's output has its one cross-entropy.
        undecided: Whether that chunk had nothing to score, and so showed nothing.
        targets_computed: Whether some mean is over targets that the loss computes, which must then be
            counted in every chunk.
    """

    labels: Count | None = None
    means: tuple[Count, ...] = ()
    sums: tuple[Count, ...] = ()
    ignored: frozenset[int] = frozenset()
    returns_sum: bool = False
    divisor: float | None = field(default=None, compare=False)
    outputs: frozenset[Path] = frozenset()
    undecided: bool = False
    targets_computed: bool = False

    @property
    def ignores_unusual_index(self) -> bool:
        return bool(self.ignored - {_USUALLY_IGNORED})


def ignored_by(options: Mapping[str, Any]) -> int:
    return _USUALLY_IGNORED if (index := options.get("ignore_index")) is None else index


def denominator(target: Tensor, options: Mapping[str, Any]) -> Tensor | None:
    """What this call of a classification loss divides by, if it takes a mean over class indices."""
    if options.get("reduction", "mean") != "mean" or not holds_classes(target):
        return None
    scored = target != ignored_by(options)
    if (class_weights := options.get("weight")) is None:
        return scored.sum()
    return (class_weights.detach().to(target.device)[target * scored] * scored).sum()


class LossTracer:
    """Follows one chunk's integer leaves to its loss.

    Equal values alone would prove nothing: a target that is masked by padding equals its source in a chunk
    that happens to have none.
    """

    def __init__(self, chunk: Any) -> None:
        self._info = LossInfo()
        self._reduced: dict[str, list[Tensor]] = {"sum": [], "mean": []}  # what loss functions returned
        self._leaves = {
            path: leaf for path, leaf in named_leaves(chunk) if holds_classes(leaf) and leaf.dim()
        }
        self._labels = None if (labels := find_labels(chunk)) is None else labels.path
        self._origins: dict[int, tuple[Path, Tensor, int | None]] = {}
        for path, leaf in self._leaves.items():
            self._origins[id(leaf)] = path, leaf, _torch.version(leaf)

    def saw_function(
        self, function: Callable[..., Any], args: Any, kwargs: Any, operands: Sequence[Tensor], result: Any
    ) -> None:
        if not isinstance(result, Tensor):
            return
        if function in CLASSIFICATION_LOSSES and holds_classes(
            target := args[CLASSIFICATION_LOSSES[function]]
        ):
            self._saw_loss(target, kwargs)
        if kwargs.get("reduction") in ("sum", "mean"):
            self._reduced[kwargs["reduction"]].append(result)
        rearranges = len(operands) == 1 and getattr(function, "__name__", "") in _REARRANGE
        if rearranges and (path := self._origin(operands[0])) is not None:
            self._origins[id(result)] = path, result, _torch.version(result)

    def info_from_loss(self, loss: Tensor) -> LossInfo:
        """The findings, given what `compute_loss` returned."""
        sums = self._reduced["sum"]
        with _torch.no_function_modes():
            divisor = sums[0].item() / value if len(sums) == 1 and (value := loss.item()) else None
        return replace(self._info, returns_sum=any(loss is total for total in sums), divisor=divisor)

    def info_from_output(self, output: Any) -> LossInfo:
        """The findings, given the model's output. That has its loss, if there is one that we can count."""
        info, means = self._info, self._reduced["mean"]
        if len(means) != 1 or not (info.means or info.targets_computed):
            return info
        return replace(info, outputs=frozenset(path for path, x in named_leaves(output) if x is means[0]))

    def _saw_loss(self, target: Tensor, options: Mapping[str, Any]) -> None:
        ignored, reduction = ignored_by(options), options.get("reduction", "mean")
        info = replace(
            self._info,
            labels=self._info.labels or self._explain(target, self._labels, ignored, loosely=True),
            ignored=self._info.ignored | {ignored},
            undecided=self._scores_nothing(ignored),
        )
        count = self._explain(target, self._origin(target), ignored)
        if reduction == "mean" and (count is None or options.get("weight") is not None):
            info = replace(info, targets_computed=True)
        elif reduction == "mean" and count is not None:
            info = replace(info, means=(*info.means, count))
        elif reduction == "sum" and count is not None:
            info = replace(info, sums=(*info.sums, count))
        self._info = info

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
