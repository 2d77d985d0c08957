"""What is settled about a model and a step before any chunk starts."""

from __future__ import annotations

import weakref
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from pipehelper._pickling import Stored
from pipehelper.runtime.memory.links import Links
from pipehelper.runtime.memory.parameters import ParameterStore


@dataclass(frozen=True, eq=False)
class Layer(Stored):
    """What the plan says about a layer, or about a module with weights outside the layers.

    Attributes:
        name: Its qualified name in the model.
        device: The device of its first stage.
        stages: The stage of each of its places in the lists of layers. It is empty for an outer module,
            which runs in whichever turn calls it.
        opens: For an outer module between two stages, such as a downsampler: the name of the layer before
            it, and the stage that it begins if it is called next.
        recomputed: Whether it runs again in the backward pass.
        has_uncast_weights: Whether autocast would cast some of its weights anew for every chunk.
        streamed_by: In a plan that streams, the worker that uploads whatever the layer has on the host.
    """

    name: str
    device: torch.device
    stages: tuple[int, ...]
    opens: tuple[str, int] | None = None
    recomputed: bool = False
    has_uncast_weights: bool = False
    streamed_by: int | None = None

    @property
    def is_outer(self) -> bool:
        return not self.stages


@dataclass(frozen=True)
class StepConfig:
    """What all chunks of a step, or a direct call of the model, go by. It is settled before any starts.

    Attributes:
        modules: The model's modules, with the `Layer` of those that have one.
        devices: The device of each stage.
        links: The links between them.
        parameters: The step's copies of weights.
        moves: Whether any stage is on an accelerator, so that tensors may have to change device.
        takes_turns: False for a direct call.
        is_cut: Whether there are several chunks.
        casts: Whether autocast is on.
        fused: The weights whose gradients bypass autograd.
        shared: The weights that several workers hold.
        home: Where a chunk sends its large outputs as soon as it has them, if anywhere.
    """

    modules: Mapping[weakref.ref[nn.Module], Layer | None]
    devices: Sequence[torch.device]
    links: Links
    parameters: ParameterStore
    moves: bool
    takes_turns: bool = False
    is_cut: bool = False
    casts: bool = False
    fused: Container[Tensor] = ()
    shared: Container[Tensor] = ()
    home: torch.device | None = None

    @cached_property
    def has_host_stage(self) -> bool:
        return any(device.type == "cpu" for device in self.devices)
