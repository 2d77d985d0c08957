"""What is known about a model for one kind of call.

Facts come from the chunks that have run so far, and the next chunk may do something else. So a fact may make
a call faster, but the runtime must be right without it, or else say that it may not have been.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipehelper.runtime.executor.cursor import longest_path
from pipehelper.runtime.layers.rng import Draws
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.probe.recorder import ProbeReport
from pipehelper.runtime.state.views import Rule
from pipehelper.runtime.state.walk import Attribute


@dataclass(frozen=True)
class ModelFacts:
    """The defaults are what is assumed before anything is known.

    Attributes:
        probe: What the probe recorded.
        path: The stages in the order visited. A model that is called twice has each of them twice.
        draws: Which RNG segments draw, and on which devices.
        missed_draws: Whether the last step drew somewhere else, so that the next must watch every segment.
        draws_privately: Whether the model draws on the CPU, and private generators serve all those draws.
        checkpoints: Whether the model has checkpoints of its own.
        reentrant: Whether some of those may run a backward pass of their own.
        restores_generators: Whether some of those may set the default generators without their locks.
        self_contained: The layers that can reach no tensor of another device.
        needs_device_mode: For each layer that was watched, whether it met such a tensor anyway.
        set_generators: The recomputed layers whose code may seed or rewind the default generators.
        expert_holders: The ids of the modules whose many children a replay's record may leave out.
        writes_attributes: Whether a call has changed an attribute of the model, if only once.
        stateful: Whether calls use state that overlapping chunks would share.
        harmless: The attributes that calls keep changing without harm, each with the rule that keeps it so.
        scratch: The names of the attributes that each chunk sets without using what it found there.
    """

    probe: ProbeReport = field(default_factory=ProbeReport)
    path: tuple[int, ...] = (0,)
    draws: Draws = field(default_factory=dict)
    missed_draws: bool = False
    draws_privately: bool = False
    checkpoints: bool = False
    reentrant: bool = False
    restores_generators: bool = False
    self_contained: frozenset[str] = frozenset()
    needs_device_mode: Mapping[str, bool] = field(default_factory=dict)
    set_generators: frozenset[str] = frozenset()
    expert_holders: frozenset[int] = frozenset()
    writes_attributes: bool = False
    stateful: bool = False
    harmless: Mapping[Attribute, Rule] = field(default_factory=dict)
    scratch: frozenset[str] = frozenset()

    def merged(self, chunks: Sequence[Observations], stages: int) -> ModelFacts:
        """These facts, and what the chunks of a finished run have added to them."""
        draws, needs = dict(self.draws), dict(self.needs_device_mode)
        for seen in chunks:
            for segment, devices in (*seen.draws.items(), *seen.late_draws.items()):
                draws[segment] = devices.union(draws.get(segment, ()))
            for layer, needed in seen.needs_device_mode.items():
                needs[layer] = needed or needs.get(layer, False)
        longest = max(self.path, *(seen.visits for seen in chunks), key=len)
        return replace(
            self,
            path=tuple(longest[: longest_path(stages)]),
            draws=draws,
            draws_privately=self.draws_privately and not any(seen.needs_cpu_generator for seen in chunks),
            needs_device_mode=needs,
            checkpoints=self.checkpoints or any(seen.checkpoints for seen in chunks),
            reentrant=self.reentrant or any(seen.reentrant for seen in chunks),
            restores_generators=self.restores_generators or any(seen.restores_generators for seen in chunks),
            writes_attributes=self.writes_attributes or any(seen.changed for seen in chunks),
        )
