"""What a plan says about the model, or about one module of it that is called by itself."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from pipehelper.placement.cost.tokens import TokenCounter
from pipehelper.placement.discover.layers import size, within
from pipehelper.placement.plan import Plan


class Spread(NamedTuple):
    """All that the default number of chunks needs to know of a module.

    Attributes:
        name: Its qualified name.
        workers: The device of each worker that its call goes through.
        layer_parameters: The mean number of parameters in one of its layers.
        tokens: Guesses the tokens of its inputs.
    """

    name: str
    workers: list[torch.device]
    layer_parameters: float
    tokens: TokenCounter


def spread_of(model: nn.Module, plan: Plan, module: nn.Module) -> Spread:
    name = next((name for name, each in model.named_modules() if each is module), "")
    layers = [layer for stage in plan.stages for layer in stage.layers if within(layer, name)]
    stages = [s for s in plan.stages if any(within(part, name) for part in (*s.layers, *s.others))]
    mean = fmean([size(model.get_submodule(x)) for x in layers] or [0]) if name else plan.layer_parameters
    workers = list({stage.worker: stage.device for stage in stages}.values())
    return Spread(name, workers, mean, TokenCounter(module))
