"""What the chunks of one run go by, and the hooks that each gets.

A run executes one schedule. A step has up to three: the probe, the chunks, and a later backward pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pipehelper.batch.tree import Path
from pipehelper.placement import Plan
from pipehelper.runtime.config import StepConfig
from pipehelper.runtime.context import LayerHook
from pipehelper.runtime.executor.cursor import Route
from pipehelper.runtime.executor.thread_state import ThreadState
from pipehelper.runtime.layers.checkpoints import OwnCheckpoints
from pipehelper.runtime.layers.device_mode import DeviceModeInLayers
from pipehelper.runtime.layers.recompute import Recompute
from pipehelper.runtime.layers.rng import ChunkRNG, RNGPolicy
from pipehelper.runtime.memory.clones import InputClones
from pipehelper.runtime.memory.gradients import Gradients
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.offload.streamer import Streamer, StreamWeights
from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.losses import WatchLosses
from pipehelper.runtime.probe.recorder import ProbeRecorder
from pipehelper.runtime.probe.workload import WorkMeter
from pipehelper.runtime.state.looks import LookBetweenTurns
from pipehelper.runtime.state.snapshot import Snapshot
from pipehelper.runtime.state.study import Study
from pipehelper.schedules.traits import traits


@dataclass(frozen=True, slots=True)
class RunConfig:
    """It is settled on the caller's thread before any chunk of the run starts.

    Attributes:
        step: What holds for all runs of the step.
        plan: The pipeline's plan.
        thread_state: The caller's, for the workers to take on.
        ready: Where each device's queue stood when the step began.
        gradients: The step's buffers.
        clones: The step's copies of the inputs of recomputed layers.
        seed: The step's seed.
        has_loss: Whether the chunks return a mean loss, whose backward pass is part of the same call.
        route: The turns.
        facts: What is known about the model.
        rng: How to use the generators.
        study: What finds out about the model's state, if the chunks run one at a time for that.
        glanced_at: Or else the model's attributes, if some of those need a look between turns.
        skipped: The modules whose children a `ReplayState` may leave out.
        traces_code: Whether the probe should find out which functions run.
        retains_graph: Whether another backward pass may follow this one.
        meter: What counts the probe's work, if that is wanted.
        streamer: The step's, if the model streams its weights.
    """

    step: StepConfig
    plan: Plan
    thread_state: ThreadState
    ready: Mapping[torch.device, torch.Event]
    gradients: Gradients
    clones: InputClones
    seed: int
    has_loss: bool
    route: Route
    facts: ModelFacts
    rng: RNGPolicy
    study: Study | None
    glanced_at: Snapshot | None
    skipped: frozenset[int]
    traces_code: bool
    retains_graph: bool
    meter: WorkMeter | None
    streamer: Streamer | None

    @property
    def is_probe(self) -> bool:
        return self.route.path is None

    @property
    def outlives_call(self) -> bool:
        return self.thread_state.grad and not self.has_loss

    @property
    def watches_everything(self) -> bool:
        return self.is_probe or self.study is not None

    @property
    def watches_functions(self) -> bool:
        """Whether the code outside the layers needs `AutoDeviceMode`."""
        loss = self.facts.probe.loss
        loss_may_change = loss.targets_computed or (self.has_loss and loss.ignores_unusual_index)
        return self.watches_everything or self.step.moves or self.step.casts or loss_may_change

    def hooks_for(
        self, chunk: int, batch: Any, seen: Observations, recorder: ProbeRecorder | None
    ) -> list[LayerHook]:
        """What happens around each layer of a chunk, outermost first. What is left out costs nothing."""
        facts = self.facts
        hooks: list[LayerHook] = []
        if self.study is not None:
            hooks += self.study.hooks_for(batch, seen)
        if self.glanced_at is not None:
            hooks.append(LookBetweenTurns(self.glanced_at, seen))
        if recorder is not None:
            hooks.append(recorder)
        if self.meter is not None:
            hooks.append(self.meter)
        if self.watches_functions:
            hooks.append(WatchLosses(counts=self.is_probe or facts.probe.loss.targets_computed))
        hooks.append(OwnCheckpoints(self.skipped))
        stream = None if self.streamer is None else StreamWeights(self.streamer, is_direct=False)
        if self.plan.recomputed:
            hooks.append(Recompute(self.clones, self.skipped, None if stream is None else stream.park))
        hooks.append(ChunkRNG(self.seed, chunk, self.rng, seen))
        if stream is not None:
            hooks.append(stream)
        if self.watches_functions:
            hooks.append(
                DeviceModeInLayers(facts.self_contained, facts.needs_device_mode, self.watches_everything)
            )
        return hooks

    def device_for(self, path: Path) -> torch.device:
        """Where to send the tensor at this place in the batch."""
        return self.facts.probe.first_use.get(path, self.step.devices[0])

    def may_defer(self, stage: int, checkpoints: bool) -> bool:
        """Deferring keeps the activations that recomputing was meant to drop, so only named schedules do."""
        saves_memory = checkpoints or not self.plan.recomputed.isdisjoint(self.plan.stages[stage].layers)
        return not (saves_memory and traits(self.plan.schedule).is_tuned)
