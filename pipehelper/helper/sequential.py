"""Keep an `nn.Sequential` callable once it is spread. Its forward, unlike a ParlAI model's, moves nothing."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import nn

from pipehelper._pickling import Stored
from pipehelper.batch import first_device, map_tensors


class MoveInput(Stored):
    """A layer's forward pre-hook. It goes by where the weights are now, so a later `.to()` still works."""

    def __call__(self, layer: nn.Module, args: Any) -> Any:
        weight = next(chain(layer.parameters(), layer.buffers()), None)
        return args if weight is None else _to(args, weight.device)


class ReturnOutput(Stored):
    """The model's forward hook, which sends the result to the device of the input."""

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Any:
        home = first_device(args)
        return output if home is None else _to(output, home)


def is_plain_sequential(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def move_between_layers(model: nn.Module) -> None:
    if not vars(model).get("_mp_moves"):
        vars(model)["_mp_moves"] = True
        for layer in model.children():
            layer.register_forward_pre_hook(MoveInput())
        model.register_forward_hook(ReturnOutput())


def _to(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)
