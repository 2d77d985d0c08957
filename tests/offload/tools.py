"""Models that are larger than their devices."""

import gc

import torch

from pipehelper import Pipeline
from pipehelper.placement.quantised import nbytes
from tests.support import LanguageModel


def size_of(module):
    return sum(map(nbytes, module.parameters()))


def language_model(layers=8, **options):
    return LanguageModel(layers, width=32, **options)


def room_for(layers, model):
    """The options for devices that can hold so many of the model's layers, with Adam's state."""
    blocks = max((each for each in model.modules() if isinstance(each, torch.nn.ModuleList)), key=size_of)
    outside = size_of(model) - size_of(blocks)
    copies = 5 if all(weight.requires_grad for weight in blocks.parameters()) else 1
    return {"offload": True, "memory": 7 * outside + layers * copies * size_of(blocks[0]), "timeout": 60}


def streaming(model, devices, layers=2, **options):
    pipe = Pipeline(model, devices, **room_for(layers, model), **options)
    assert pipe.plan.streamed
    return pipe


def streamed_weights(pipe):
    layers = map(pipe.model.get_submodule, pipe.plan.streamed)
    return [weight for layer in layers for weight in layer.parameters() if weight.is_cpu]


def allocated(devices):
    gc.collect()
    return [torch.accelerator.memory_allocated(device) for device in devices]


def uploaded(log):
    return sum(entry.nbytes for entry in log if entry.crosses_a_link and entry.source == "cpu")


def downloaded(log):
    return sum(entry.nbytes for entry in log if entry.crosses_a_link and entry.target == "cpu")
