"""Guess how many tokens or pixels a module will make of a tensor, from the weights that could read it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median_low

from torch import Tensor, nn

from pipehelper.placement.discover.layers import LOOK_UPS

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class TokenCounter:
    """It keeps only sizes, so it does not keep the module alive."""

    def __init__(self, module: nn.Module) -> None:
        self._patches: dict[tuple[int, int], int] = {}  # the elements in a token, by dimensions and channels
        self._embeds, widths = False, []
        for inner in module.modules():
            if isinstance(inner, LOOK_UPS):
                self._embeds = True
            elif isinstance(inner, _CONVOLUTIONS):
                shape = len(inner.stride) + 2, inner.in_channels
                self._patches.setdefault(shape, inner.in_channels * math.prod(inner.stride))
                widths.append(inner.in_channels)
            else:  # a quantised weight is packed, so the module's own word comes first
                own = (weight for weight in inner.parameters(recurse=False) if weight.dim() > 1)
                widths += (vars(inner).get("in_features") or min(weight.shape[-2:]) for weight in own)
        self._features, self._width = frozenset(widths), median_low(widths or [1])

    def count(self, inputs: Sequence[Tensor]) -> float:
        """The tokens of the input that has the most."""
        dense = [tensor for tensor in inputs if not tensor.is_nested]
        # Beside images or sound, integers are labels or a mask, unless there is a table to look them up in.
        reads_ids = self._embeds or not any(tensor.is_floating_point() for tensor in dense)
        return max(
            (tensor.numel() / max(1, self._token_size(tensor, reads_ids)) for tensor in dense), default=0
        )

    def _token_size(self, tensor: Tensor, reads_ids: bool) -> int:
        if tensor.dim() > 2 and (patch := self._patches.get((tensor.dim(), tensor.shape[1]))):
            return patch
        if not tensor.is_floating_point():
            return 1 if reads_ids else self._width
        if tensor.dim() > 1 and tensor.shape[-1] in self._features:
            return tensor.shape[-1]
        return self._width  # a stem that we cannot see through tends to keep about as many numbers as it gets
