"""What a chunk sees of the model. It is merged into the `ModelFacts` once all chunks have stopped."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(slots=True)
class Observations:
    """What one chunk has seen of the model. Only its own thread writes here; the step reads it between runs.

    Attributes:
        visits: The stages that it went through.
        draws: For each RNG segment that it watched, the devices whose default generators were used.
        late_draws: The same for segments that were not expected to draw, and were given private generators.
        drew: Whether it used its seed.
        drew_in_backward: Whether its backward pass drew too, other than in a replay.
        needs_cpu_generator: Whether it used the CPU's generator in a way that a private one cannot serve.
        checkpoints: Whether it entered a checkpoint of the model's own.
        reentrant: Whether one of those may run a backward pass of its own.
        restores_generators: Whether one of those may set the default generators without their locks.
        has_late_checkpoint: Whether one does so only because the step did not expect any checkpoint.
        mixes_in_checkpoint: Whether code in one of those needed the device mode, as its replay then does.
        needs_device_mode: For each layer that it watched, whether that met another device's tensor.
        device_error: Whether a layer that it did not watch met one, and raised.
        changed: The changes to the model that it saw, in order.
        attributes: Its own view of the attributes that calls are known to change, by owner's id and key.
        ignored: The indexes that its classification losses ignored.
        denominators: What each of those that takes a mean divides by, if it was asked to count.
        moments: The statistics of its calls of BatchNorm.
    """

    visits: Sequence[int] = ()
    draws: dict[Hashable, frozenset[torch.device]] = field(default_factory=dict)
    late_draws: dict[Hashable, frozenset[torch.device]] = field(default_factory=dict)
    drew: bool = False
    drew_in_backward: bool = False
    needs_cpu_generator: bool = False
    checkpoints: bool = False
    reentrant: bool = False
    restores_generators: bool = False
    has_late_checkpoint: bool = False
    mixes_in_checkpoint: bool = False
    needs_device_mode: dict[str, bool] = field(default_factory=dict)
    device_error: bool = False
    changed: dict[Any, None] = field(default_factory=dict)
    attributes: Mapping[tuple[int, str], Any] = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)
    denominators: list[Tensor] = field(default_factory=list)
    moments: list[Any] = field(default_factory=list)
