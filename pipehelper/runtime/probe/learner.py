"""One step's use of the `FactsCache`. It runs on the caller's thread, while no chunk does."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from torch import nn

from pipehelper.placement import Plan
from pipehelper.runtime.config import Layer
from pipehelper.runtime.executor.cursor import longest_path
from pipehelper.runtime.layers.replay_state import expert_holders
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.probe.cache import FactsCache, Known, Miss
from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.mutation import MutationDetector
from pipehelper.runtime.probe.reach import self_contained, set_generators
from pipehelper.runtime.probe.recorder import ProbeReport
from pipehelper.runtime.probe.snapshot import Snapshot
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.schedules.traits import traits


class Learner:
    """`ragged` has the dimensions in which the step's chunks differ.

    Attributes:
        needs_probe: Whether nothing was known about this kind of call.
        facts: What the step goes by. It changes once, after the probe. What later chunks show serves later
            steps only, so that a backward pass finds the path that its forward pass took.
        detector: What the next run's chunks compare the model's attributes with, if they have to.
    """

    def __init__(
        self,
        cache: FactsCache,
        warnings: WarnOnce,
        model: nn.Module,
        plan: Plan,
        layers: Sequence[tuple[nn.Module, Layer]],
        kind: Hashable,
        ragged: frozenset[tuple[int, int]],
    ) -> None:
        self._cache, self._warnings = cache, warnings
        self._model, self._plan, self._layers = model, plan, layers
        # A size that the model keeps on itself is harmless until it varies, so that is part of the kind.
        self._kind, self._ragged = (kind, ragged), ragged
        found = cache.recall(self._kind)
        self._miss = found if isinstance(found, Miss) else None
        self.needs_probe = self._miss is not None
        known = found if isinstance(found, Known) else Known(ModelFacts(), None)
        self.facts, self._snapshot = cache.corrected(known.facts), known.snapshot
        self.detector = self._new_detector() if self.needs_probe else None

    @property
    def is_serial(self) -> bool:
        """Whether the chunks must run one at a time."""
        is_suspect = self.detector is not None and not self.detector.overlapping
        return self.facts.stateful or is_suspect or traits(self._plan.schedule).is_serial

    @property
    def traces_code(self) -> bool:
        """Whether the probe should find out if the call can read the plain values that have changed."""
        miss = self._miss
        return miss is not None and bool(miss.changes) and all(change.attribute for change in miss.changes)

    def after_probe(self, report: ProbeReport, seen: Observations) -> None:
        stages = len(self._plan.stages)
        facts = replace(
            self.facts.merged([seen], stages),
            probe=report,
            path=_path_to_plan_for(seen.visits, stages),
            self_contained=self_contained(self._layers) if self._leaves_the_host() else frozenset(),
            set_generators=set_generators(self._layers),
            expert_holders=expert_holders(module for module, _ in self._layers),
            stateful=report.process_wide is not None,
        )
        self.facts = self._cache.corrected(facts)
        self._snapshot = Snapshot(self._model.named_modules())
        self._warnings.misplaced_weights(self._model, self._plan)
        if seen.changed:
            self._cache.note_attribute_writes()
        if seen.changed or (self._ragged and self._cache.writes_attributes):
            # The attribute may be a table that is built on first use. The next chunks will tell.
            self.detector = self._new_detector()
        else:
            self.detector = self._new_detector(overlapping=True) if self._ragged else None

    def conclude(
        self, probe: Observations | None, others: Sequence[Observations], missed_draws: bool
    ) -> None:
        """Learn from a step whose forward passes have all run."""
        chunks = others if probe is None else [probe, *others]
        could_overlap = len(chunks) > 1 and not traits(self._plan.schedule).is_serial
        changed = self._changes_by(others) if could_overlap and not self.facts.stateful else []
        facts = replace(self.facts.merged(chunks, len(self._plan.stages)), missed_draws=missed_draws)
        if changed or facts.stateful:
            # State can carry a tensor anywhere, and a snapshot would never match.
            facts = replace(facts, stateful=True, writes_attributes=True, self_contained=frozenset())
            self._cache.remember(self._kind, Known(facts, None))
        elif not facts.probe.loss.undecided and (self.detector is None or len(chunks) > 1):
            self._cache.remember(self._kind, Known(facts, self._snapshot))
        overlapped, self.detector, self._snapshot, self._layers = not self.is_serial, None, None, ()

        if changed:
            self._warnings.state(changed, overlapped)
        if could_overlap and facts.probe.process_wide:
            self._warnings.process_wide(facts.probe.process_wide)
        if could_overlap and self._miss is not None and self._miss.is_chronic:
            self._warnings.probes_every_step([change.name for change in self._miss.changes])
        if len(chunks) > 1:
            self._warnings.coupled_rows(facts.probe)

    def discard(self) -> None:
        """The facts have proved wrong: have the next such call probe again."""
        self._cache.forget(self._kind)

    def _changes_by(self, chunks: Sequence[Observations]) -> list[str]:
        if self.detector is not None:
            return list(dict.fromkeys(name for seen in chunks for name in seen.changed))
        return [] if self._snapshot is None else self._snapshot.changes()

    def _leaves_the_host(self) -> bool:
        return any(stage.device.type != "cpu" for stage in self._plan.stages)

    def _new_detector(self, overlapping: bool = False) -> MutationDetector:
        layers = [module for module, layer in self._layers if not layer.is_outer]
        return MutationDetector(self._model, layers, overlapping)


def _path_to_plan_for(visits: Sequence[int], stages: int) -> tuple[int, ...]:
    """Stages that the probe skipped, the next chunk may well visit."""
    if all(map(int.__lt__, visits, visits[1:])):
        return tuple(range(stages))
    return tuple(visits[: longest_path(stages)])
