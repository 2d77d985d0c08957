"""Move the scales of bitsandbytes' layers together with their weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from pipehelper.placement.quantised import is_bitsandbytes, scales

Move = Callable[[Tensor, torch.device], Tensor]


def layers_with_scales(model: nn.Module) -> dict[Tensor, list[nn.Module]]:
    """The layers of each weight of bitsandbytes."""
    found: dict[Tensor, list[nn.Module]] = {}
    for module in model.modules():
        for weight in filter(is_bitsandbytes, module.parameters(recurse=False)):
            found.setdefault(weight, []).append(module)
    return found


@contextmanager
def scales_following(
    weight: Tensor, layers: Sequence[nn.Module], device: torch.device, move: Move, undo: ExitStack
) -> Iterator[None]:
    """Around the move of a weight to `device`. If that move is undone, the scales go back too."""
    if not layers or weight.device == device:
        yield
        return
    # Other kernels would misread that layout, and bitsandbytes' own way back does not restore the scales.
    if getattr(vars(weight).get("quant_state"), "packing_format_for_cpu", False):
        raise ValueError(
            "bitsandbytes has repacked the 4-bit weights for inference on the CPU, so they cannot move to "
            f"{device}. Load the model again, and place it before its first call."
        )
    undo.callback(_bring_scales, weight, layers, lambda tensor, home: tensor.cpu().to(home))
    yield
    _bring_scales(weight, layers, move)


def _bring_scales(weight: Tensor, layers: Sequence[nn.Module], move: Move) -> None:
    # The attributes are rebound, since layers on different devices may have begun with one table of codes.
    for holder in (weight, *layers):
        for table, name in scales(holder):
            if (tensor := table[name]).device != weight.device:
                is_alias = (tensor.shape, tensor.dtype) == (weight.shape, weight.dtype)  # as in 8-bit layers
                table[name] = weight.data if is_alias else move(tensor, weight.device)
