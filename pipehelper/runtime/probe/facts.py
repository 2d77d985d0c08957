"""What is known about a model for one kind of call.

Facts come from the chunks that have run so far, and the next chunk may do something else. So a fact may make
a call faster, but the runtime must be right without it, or else say that it may not have been.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipehelper.runtime.context import Observations
from pipehelper.runtime.executor.cursor import longest_path
from pipehelper.runtime.layers.rng import Draws
from pipehelper.runtime.probe.recorder import ProbeReport
from pipehelper.runtime.probe.snapshot import Snapshot

MOST_KINDS = 16
_MOST_MISSES = 8
_PROBES_FOR_A_COUNTER = 2


@dataclass(frozen=True)
class ModelFacts:
    """The defaults are what is assumed before anything is known.

    Attributes:
        probe: What the probe recorded.
        path: The stages in the order visited. A model that is called twice has each of them twice.
        draws: Which RNG segments draw, and on which devices.
        missed_draws: Whether the last step drew somewhere else, so that the next must watch every segment.
        checkpoints: Whether the model has checkpoints of its own.
        reentrant: Whether some of those may run a backward pass of their own.
        self_contained: The layers that can reach no tensor of another device.
        needs_device_mode: For each layer that was watched, whether it met such a tensor anyway.
        writes_attributes: Whether a call has changed an attribute of the model, if only once.
        stateful: Whether calls keep doing so, or use other state that overlapping chunks would share.
    """

    probe: ProbeReport = field(default_factory=ProbeReport)
    path: tuple[int, ...] = (0,)
    draws: Draws = field(default_factory=dict)
    missed_draws: bool = False
    checkpoints: bool = False
    reentrant: bool = False
    self_contained: frozenset[str] = frozenset()
    needs_device_mode: Mapping[str, bool] = field(default_factory=dict)
    writes_attributes: bool = False
    stateful: bool = False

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
            needs_device_mode=needs,
            checkpoints=self.checkpoints or any(seen.checkpoints for seen in chunks),
            reentrant=self.reentrant or any(seen.reentrant for seen in chunks),
            writes_attributes=self.writes_attributes or any(seen.changed for seen in chunks),
        )


class Known(NamedTuple):
    """Facts, and the model's attributes for which they hold. Those of a stateful model have no snapshot."""

    facts: ModelFacts
    snapshot: Snapshot | None


class FactsCache:
    """The facts of the latest kinds of call. Each lasts until somebody changes an attribute of the model.

    A number that keeps changing without any effect on the facts, such as a step counter, stops counting.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, Known] = {}
        self._misses = 0
        self._changed: list[str] = []
        self._outdated: tuple[Hashable, ModelFacts] | None = None  # by those changes, which are all numbers
        self._idle_changes: Counter[str] = Counter()
        self._failed_layers: dict[str, bool] = {}
        self.writes_attributes = self.draws = False  # whether any kind of call has been seen to

    @property
    def keeps_missing(self) -> bool:
        """Whether many calls in a row have found nothing here."""
        return self._misses >= _MOST_MISSES

    @property
    def changed(self) -> Sequence[str]:
        """The attributes whose change made the latest call find nothing."""
        return self._changed

    def recall(self, kind: Hashable) -> Known | None:
        with self._lock:
            self._changed, self._outdated = [], None
            known = self._known.get(kind)
            if known is None or not self._still_holds(kind, known):
                self._known.pop(kind, None)
                self._misses += 1
                return None
            self._misses = 0
            return known

    def remember(self, kind: Hashable, known: Known) -> None:
        with self._lock:
            if self._outdated is not None and self._outdated[0] == kind:
                is_same = _essence(self._outdated[1]) == _essence(known.facts)
                for name in self._changed:
                    self._idle_changes[name] = self._idle_changes[name] + 1 if is_same else 0
                self._outdated = None
            self._known.pop(kind, None)  # so that it counts as the newest
            self._known[kind] = known
            if len(self._known) > MOST_KINDS:
                del self._known[next(iter(self._known))]

    def forget(self, kind: Hashable) -> None:
        with self._lock:
            self._known.pop(kind, None)

    def forget_all_but_state(self) -> None:
        with self._lock:
            self._known = {kind: known for kind, known in self._known.items() if known.facts.stateful}
            self._misses = 0

    def note_attribute_writes(self) -> None:
        self.writes_attributes = True

    def note_draws(self) -> None:
        self.draws = True

    def note_failure(self, chunks: Iterable[Observations]) -> None:
        """Keep the one thing that a failed call teaches: which layers need the device mode after all."""
        with self._lock:
            for seen in chunks:
                self._failed_layers |= {
                    name: True for name, needed in seen.needs_device_mode.copy().items() if needed
                }

    def with_failures(self, facts: ModelFacts) -> ModelFacts:
        with self._lock:
            failed = dict(self._failed_layers)
        return replace(facts, needs_device_mode={**facts.needs_device_mode, **failed}) if failed else facts

    def _still_holds(self, kind: Hashable, known: Known) -> bool:
        if known.snapshot is None:
            return True
        changes = known.snapshot.changes_between_calls()
        self._changed = [
            name
            for name, is_number in changes
            if not is_number or self._idle_changes[name] < _PROBES_FOR_A_COUNTER
        ]
        if self._changed and all(change.is_number for change in changes):
            self._outdated = kind, known.facts
        elif changes and not self._changed:
            known.snapshot.accept_numbers()
        return not self._changed


def _essence(facts: ModelFacts) -> object:
    """What a later chunk could not make up for, or only with a warning."""
    drawing = {segment for segment, devices in facts.draws.items() if devices}
    return facts.probe.loss, drawing, facts.checkpoints, facts.writes_attributes
