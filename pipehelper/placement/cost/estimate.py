"""Guess each part's work without an example: every weight is used once for each token or pixel."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby

from torch import nn

from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.discover.layers import LOOK_UPS
from pipehelper.placement.discover.parts import Part

_POOLS = {
    nn.MaxPool1d: 1,
    nn.AvgPool1d: 1,
    nn.MaxPool2d: 2,
    nn.AvgPool2d: 2,
    nn.MaxPool3d: 3,
    nn.AvgPool3d: 3,
}
_SHRINKING = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_POOLS)
_GROWING = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def estimate(parts: Sequence[Part], training: bool, counted: Mapping[str, float] | None = None) -> list[Cost]:
    """One cost for each part. Only their ratios mean anything, and activations stay unknown.

    `counted` has the work of the parts' forward passes, if a real batch has shown it.
    """
    costs = []
    behind_trainable = False
    for part, positions in zip(parts, _positions(parts), strict=True):
        multiplying = (module for module in _modules(part) if not isinstance(module, LOOK_UPS))
        weights = [weight for module in multiplying for weight in module.parameters(recurse=False)]
        parameters = sum(weight.numel() for weight in weights)
        forward = positions * parameters if counted is None else counted.get(part.name, 0)
        learnt = forward * (
            sum(weight.numel() for weight in weights if weight.requires_grad) / (parameters or 1)
        )
        behind_trainable |= any(tensor.requires_grad for tensor in part.tensors)
        costs.append(Cost(forward, forward * behind_trainable, learnt) if training else Cost(forward))
    return costs


def _modules(part: Part) -> list[nn.Module]:
    return [] if part.module is None else list(part.module.modules())


def _positions(parts: Sequence[Part]) -> list[float]:
    """How many tokens or pixels each part sees, where the busiest layer of each tower sees 1.

    A tower is a module that holds lists of layers, such as a vision encoder. Its strides end with it.
    """
    towers, tower = {}, next(_list_of(part) for part in parts if part.is_layer)
    for part in parts:
        tower = _list_of(part) if part.is_layer else tower
        towers[part] = tower.rpartition(".")[0]
    positions: list[float] = []
    for _, members in groupby(parts, towers.__getitem__):
        own = list(members)
        scales = list(accumulate(_rescalings(own), operator.mul))
        most = max(scale for scale, part in zip(scales, own, strict=True) if part.is_layer) or 1
        positions += (scale / most for scale in scales)
    return positions


def _list_of(layer: Part) -> str:
    """The name of the outermost list that holds the layer."""
    return re.split(r"(?:^|\.)[0-9]+(?:\.|$)", layer.name)[0]


def _rescalings(tower: Sequence[Part]) -> list[float]:
    """By how much each part changes the number of positions."""

    def stride(part: Part, kinds: tuple[type[nn.Module], ...]) -> int:
        # A residual shortcut has the same stride as its block, so take the largest instead of the product.
        return max([1, *(_volume(module) for module in _modules(part) if isinstance(module, kinds))])

    factors = [stride(part, _GROWING) / stride(part, _SHRINKING) for part in tower]
    layers = [index for index, part in enumerate(tower) if part.is_layer]
    down = [index for index in layers if _list_of(tower[index]) == _list_of(tower[layers[0]])]
    # A U-Net upsamples only back to its input's size. If no module of its first list downsamples, the forward
    # must do so with a function, so assume that those layers shrink by as much as the later ones grow.
    if len(down) < len(layers) and all(factors[index] == 1 for index in down):
        growth = max(1, math.prod(factors[down[-1] :]))
        for index in down:
            factors[index + 1] /= growth ** (1 / len(down))
    return factors


def _volume(module: nn.Module) -> int:
    stride = vars(module)["stride"]
    if isinstance(stride, int):  # unlike a convolution, a pooling module does not expand it to a tuple
        return stride ** next(dims for kind, dims in _POOLS.items() if isinstance(module, kind))
    return math.prod(stride)
