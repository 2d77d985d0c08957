"""Finding out what a call keeps on the model, from chunks that run one at a time.

The probe shows what changes. That may be a table that is built on first use, so if there is any such thing,
the other chunks of the step follow one by one, and show what keeps changing and who reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.context import LayerHook
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.state import switches
from pipehelper.runtime.state.carried import holds_rows
from pipehelper.runtime.state.descriptors import can_watch
from pipehelper.runtime.state.looks import LookBeforeLayers
from pipehelper.runtime.state.operands import Operands, WatchOperands
from pipehelper.runtime.state.saved import SavedState
from pipehelper.runtime.state.snapshot import Change, How, Snapshot
from pipehelper.runtime.state.subject import Subject, is_declared
from pipehelper.runtime.state.variables import LookAtVariables, shared_with_hooks
from pipehelper.runtime.state.verdict import Verdict, judge
from pipehelper.runtime.state.views import Rule, Write
from pipehelper.runtime.state.walk import Attribute, Place
from pipehelper.runtime.state.watch import Watch


class Study:
    """With `saves`, it can compare the contents of tensors, and undo the step.

    Attributes:
        snapshot: The model before the probe, and after the probe as that left it.
        flipped: The switches of PyTorch's that a chunk set for a while.
        touched: The dicts that the probe wrote.
    """

    def __init__(self, subject: Subject, saves: bool) -> None:
        self._subject, self._homes = subject, subject.homes()
        self._saved = self._before = SavedState(subject.model) if saves else None
        self._settings, self._variables = switches.read(), shared_with_hooks(subject)
        self._look_again()
        self.flipped: list[str] = []
        self.touched: set[int] = set()
        self._by_probe: list[Change] = []
        self._rows: list[tuple[Place, Tensor]] = []  # where the probe left its rows
        self._stale: list[str] = []
        self._backward_comes_first = False
        self._watch: Watch | None = None
        self._chunks = 0

    def hooks_for(self, batch: Any, seen: Observations) -> list[LayerHook]:
        guard = None if self._saved is None else self._saved.before_function
        return [
            LookBeforeLayers(self.snapshot, seen),
            LookAtVariables(self._variables, seen),
            WatchOperands(self._operands, batch, guard),
        ]

    def after_probe(self, seen: Observations, rows: int) -> None:
        """Add to `seen` what only shows now, and take the model as it is for the start."""
        operands, written = self._operands, self._written()
        seen.changed.update(dict.fromkeys(written))
        self._by_probe, self.touched = list(seen.changed), self.snapshot.touched_dicts()
        self._note_flips()
        saved = {place.name for use in operands.uses.values() if use.may_be_saved for place in use.places}
        self._backward_comes_first = any(
            change.name in saved or change.name.endswith(".requires_grad") for change in written
        )
        owners = {change.name.rpartition(".")[0] for change in seen.changed}
        self._stale = [
            place.name
            for place in self._whole_batches(operands.used)
            if place.name.rpartition(".")[0] in owners and not _is_buffer(place)
        ]
        self._look_again()
        before = {place.name: tensor for place, tensor in operands.held}
        for place, tensor in self._operands.held:
            old = before.get(place.name)
            is_fixed = old is tensor or (old is not None and _is_buffer(place) and old.shape == tensor.shape)
            if not is_fixed and operands.comes_from_batch(tensor) and not self._is_declared(place.name):
                self._rows += [(place, tensor)] * holds_rows(tensor, rows)

    def watch(self, chunks: Sequence[tuple[Observations, int]], suspects: Collection[str]) -> Watch:
        """For the step's chunks, the probe first. `suspects` names more attributes to watch."""
        changed = dict.fromkeys(change.attribute for change in self._by_probe)
        changed |= dict.fromkeys(place.attribute for place, _ in self._rows)
        # Assigning a buffer or an item looks like a read, so there only a use as an operand counts.
        carrying = {p.attribute for p, x in self._rows if x.is_floating_point() and not _is_buffer(p)}
        carrying -= {change.attribute for change in self._by_probe if change.how is How.ITEMS}
        rules = {
            each: Rule(self._homes.get(each.module), is_joined=True, carries_rows=each in carrying)
            for each in (*changed, *self.snapshot.find(suspects))
            if each is not None and self.can_watch(each)
        }
        self._watch, self._chunks = Watch(rules, chunks, runs_alone=True), len(chunks)
        for attribute, history in self._watch.histories.items():
            if attribute in changed:
                history.views[0].own = Write(history.start.value)
        self._before = SavedState(self._subject.model) if len(chunks) > 1 else None
        return self._watch

    def can_watch(self, attribute: Attribute | None) -> bool:
        if attribute is None or self._subject.is_compiled or not can_watch(attribute):
            return False
        return attribute.key not in self._in_compiled_code

    @cached_property
    def _in_compiled_code(self) -> set[str]:
        return _torch.attributes_in_compiled_code()

    def needs_second_chunk(self, backward: bool) -> bool:
        """Whether the next chunk's forward pass should run alone too, before any backward pass."""
        return bool(self._rows) and self._chunks > 1 and not (backward and self._backward_comes_first)

    def back_to_probe(self) -> Callable[[], None]:
        """After that: put the model as the probe's backward pass expects it. The result undoes this."""
        assert self._before is not None
        now = SavedState(self._subject.model)
        self._before.restore()
        return now.restore

    def carrying(self, error: BaseException | None = None) -> list[str]:
        """The names under which a chunk has found the rows of another call. `error` is what it raised."""
        names = self._stale + ([] if self._watch is None else self._watch.carrying())
        names += [place.name for place, tensor in self._rows if id(tensor) in self._operands.used]
        if _is_about_shapes(error):
            names += [
                place.name for place in self._whole_batches(self._operands.used | self._operands.measured)
            ]
        return list(dict.fromkeys(names)) if self._subject.is_cut else []

    def roll_back(self) -> None:
        assert self._saved is not None
        self._saved.restore()

    def verdict(self, others: Iterable[Observations], checkpoints: bool) -> Verdict:
        """Once the other chunks have run."""
        assert self._watch is not None
        self._note_flips()
        changes = [*(change for seen in others for change in seen.changed), *self._written()]
        return judge(dict.fromkeys(changes), self._watch.histories, self._operands, checkpoints)

    def _look_again(self) -> None:
        subject = self._subject
        self.snapshot = Snapshot(subject.model.named_modules(), self._homes)
        self.snapshot.is_expected = partial(is_expected, subject.declared, ())
        self._operands = Operands(self.snapshot.places)

    def _written(self) -> list[Change]:
        """All that differs from the snapshot, with the writes that it cannot see itself."""
        places = [place for use in self._operands.uses.values() if use.is_written for place in use.places]
        places += [] if self._before is None else self._before.overwritten()
        unseen = (self.snapshot.change_at(place) for place in places if not self._is_declared(place.name))
        return [*self.snapshot.changes(), *unseen]

    def _note_flips(self) -> None:
        before, self._settings = self._settings, switches.read()
        names = switches.shared(self._operands.settings, before, self._settings)
        self.flipped += [name for name in names if name not in self.flipped and not self._is_declared(name)]

    def _whole_batches(self, used: Collection[int]) -> list[Place]:
        """Where a chunk found, and used, something with the rows of the uncut batch."""
        rows, operands = sum(self._subject.rows), self._operands
        return [
            place
            for place, x in operands.held
            if id(x) in used
            and x.is_floating_point()
            and holds_rows(x, rows)
            and rows in x.shape[:2]
            and not self._is_declared(place.name)
        ]

    def _is_declared(self, name: str) -> bool:
        return is_declared(name, self._subject.declared)


def is_expected(declared: Sequence[str], harmless: Collection[Attribute], change: Change) -> bool:
    """Whether a change is no news, for a `Snapshot`."""
    return change.attribute in harmless or is_declared(change.name, declared)


def _is_buffer(place: Place) -> bool:
    owner = place.table.owner and place.table.owner()
    return isinstance(owner, torch.nn.Module) and place.table.live is _torch.own_buffers(owner)


def _is_about_shapes(error: BaseException | None) -> bool:
    is_plain = type(error) in (RuntimeError, ValueError)
    return is_plain and any(word in str(error).lower() for word in ("size", "shape"))
