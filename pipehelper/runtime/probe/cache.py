"""The facts of the latest kinds of call. Each lasts until somebody changes an attribute that it rests on."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.workload import Workloads
from pipehelper.runtime.state.snapshot import Change, Snapshot

_MOST_KINDS = 16
_MOST_MISSES = 8


class Known(NamedTuple):
    """Facts, and the model's attributes for which they hold. Those of a stateful model have no snapshot."""

    facts: ModelFacts
    snapshot: Snapshot | None


class Miss(NamedTuple):
    """Nothing is known about a call.

    Attributes:
        changes: Those that made earlier facts out of date, if there were any.
        is_chronic: Whether many calls in a row have missed.
    """

    changes: Sequence[Change]
    is_chronic: bool


class FactsCache:
    """Direct calls may come from several threads at once, so it has a lock.

    Attributes:
        writes_attributes: Whether any kind of call has been seen to, if only once.
        suspects: The names of the attributes that some kind of call keeps changing.
        distrusted: The kinds of call whose state first appeared while their chunks overlapped.
        carrying: The kinds of call that pass their rows on to the next call, and so must not be cut.
        workloads: How much work the calls have turned out to be.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, Known] = {}
        self._misses = 0
        self._trusts_reach = True
        self.writes_attributes = False
        self.suspects: set[str] = set()
        self.distrusted: set[Hashable] = set()
        self.carrying: set[Hashable] = set()
        self.workloads = Workloads()

    def recall(self, kind: Hashable) -> Known | Miss:
        with self._lock:
            known = self._known.get(kind)
            changes = [] if known is None else _relevant_changes(known)
            if known is not None and not changes:
                self._misses = 0
                return known
            self._known.pop(kind, None)
            self._misses += 1
            return Miss(changes, self._misses >= _MOST_MISSES)

    def remember(self, kind: Hashable, known: Known) -> None:
        with self._lock:
            self._known.pop(kind, None)  # so that it counts as the newest
            self._known[kind] = known
            if len(self._known) > _MOST_KINDS:
                del self._known[next(iter(self._known))]

    def forget(self, kind: Hashable) -> None:
        with self._lock:
            self._known.pop(kind, None)

    def scratch(self) -> set[str]:
        """The names of the attributes that some kind of call sets without using what it found there."""
        with self._lock:
            return {name for known in self._known.values() for name in known.facts.scratch}

    def auxiliary_loss(self) -> str | None:
        """The name under which some kind of call returns a load-balancing loss."""
        with self._lock:
            return next(
                filter(None, (known.facts.probe.auxiliary_loss for known in self._known.values())), None
            )

    def note_attribute_writes(self) -> None:
        self.writes_attributes = True

    def note_device_error(self) -> None:
        """A layer that seemed self-contained was not. Its siblings will be no different."""
        self._trusts_reach = False

    def corrected(self, facts: ModelFacts) -> ModelFacts:
        return facts if self._trusts_reach else replace(facts, self_contained=frozenset())


def _relevant_changes(known: Known) -> list[Change]:
    """A plain value that no code of the call names, such as a step counter, cannot alter what it does."""
    if known.snapshot is None or not (changes := known.snapshot.changes_between_calls()):
        return []
    names = known.facts.probe.names_in_code
    relevant = [c for c in changes if names is None or c.plain_key is None or c.plain_key in names]
    if not relevant:
        known.snapshot.accept()
    return relevant
