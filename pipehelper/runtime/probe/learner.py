"""One step's use of the `FactsCache`. It runs on the caller's thread, while no chunk does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from torch import distributed

from pipehelper.placement import Plan
from pipehelper.runtime.executor.cursor import longest_path
from pipehelper.runtime.layers.replay_state import expert_holders
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.probe.cache import FactsCache, Known, Miss
from pipehelper.runtime.probe.draws import draws_privately
from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.reach import self_contained, set_generators
from pipehelper.runtime.probe.recorder import ProbeReport
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.runtime.state import switches
from pipehelper.runtime.state.carried import CarriedState
from pipehelper.runtime.state.snapshot import Snapshot
from pipehelper.runtime.state.study import Study, is_expected
from pipehelper.runtime.state.subject import Subject, is_declared
from pipehelper.runtime.state.watch import Watch
from pipehelper.schedules.traits import traits


class Learner:
    """`ragged` has the dimensions in which the step's chunks differ.

    Attributes:
        needs_probe: Whether nothing was known about this kind of call.
        facts: What the step goes by. What chunks other than the probe show about their path serves later
            steps only, so that a backward pass finds the path that its forward pass took.
        study: What finds out about the model's state, while that is under way.
    """

    def __init__(
        self,
        cache: FactsCache,
        warnings: WarnOnce,
        plan: Plan,
        subject: Subject,
        kind: Hashable,
        ragged: frozenset[tuple[int, int]],
        has_loss: bool,
    ) -> None:
        if subject.is_cut and kind in cache.carrying:
            raise CarriedState
        self._cache, self._warnings, self._plan, self._subject = cache, warnings, plan, subject
        # A size that the model keeps on itself is harmless until it varies, so that is part of the kind.
        self._kind, self._key, self._ragged, self._has_loss = kind, (kind, ragged), ragged, has_loss
        found = cache.recall(self._key)
        self._miss = found if isinstance(found, Miss) else None
        self.needs_probe = self._miss is not None
        known = found if isinstance(found, Known) else Known(ModelFacts(), None)
        self.facts, self._snapshot = cache.corrected(known.facts), known.snapshot
        self.study: Study | None = None
        self._watch: Watch | None = None
        self._has_probed = False
        self._flipped: list[str] = []

    @property
    def is_serial(self) -> bool:
        """Whether the chunks must run one at a time."""
        return self.facts.stateful or self.study is not None or traits(self._plan.schedule).is_serial

    @property
    def traces_code(self) -> bool:
        """Whether the probe should find out if the call can read the plain values that have changed."""
        miss = self._miss
        return miss is not None and bool(miss.changes) and all(change.plain_key for change in miss.changes)

    @property
    def glanced_at(self) -> Snapshot | None:
        """What overlapping chunks should look at between their turns."""
        snapshot = self._snapshot
        is_needed = snapshot is not None and snapshot.needs_glances and self._subject.is_cut
        return snapshot if is_needed and not self.is_serial else None

    def before_probe(self) -> None:
        # Uncut calls of a model that writes are probed every time, and have nothing to gain from the copies.
        self.study = Study(self._subject, saves=self._subject.is_cut or not self._cache.writes_attributes)

    def after_probe(self, report: ProbeReport, seen: Observations, rows: int) -> None:
        cache, study, layers, stages = self._cache, self.study, self._subject.layers, len(self._plan.stages)
        assert study is not None
        self.giving_up_if_carried(partial(study.after_probe, seen, rows))
        self._has_probed, self._snapshot, self._flipped = True, study.snapshot, study.flipped
        is_known_to_share = self._kind in cache.carrying or self._key in cache.distrusted
        facts = replace(
            self.facts.merged([seen], stages),
            probe=report,
            path=_path_to_plan_for(seen.visits, stages),
            self_contained=self_contained(layers) if self._leaves_the_host() else frozenset(),
            draws_privately=draws_privately(seen, layers),
            set_generators=set_generators((module, layer) for module, layer in layers if layer.recomputed),
            expert_holders=expert_holders(module for module, _ in layers),
            stateful=report.process_wide is not None or bool(study.flipped) or is_known_to_share,
            writes_attributes=bool(seen.changed or self._subject.declared),
        )
        self.facts = cache.corrected(facts)
        self._warnings.misplaced_weights(self._subject.model, self._plan)
        if seen.changed:
            cache.note_attribute_writes()
        if not (seen.changed or cache.suspects or (self._ragged and cache.writes_attributes)):
            study.snapshot.allow_writes_to(study.touched)
            self.study = None

    def begin(self, chunks: Sequence[tuple[Observations, int]]) -> None:
        """These chunks, each with its rows, are about to run or to go on. They come in a loop's order."""
        if self.study is not None:
            self._watch = self.study.watch(chunks, self._cache.suspects)
        elif self.facts.harmless and len(chunks) > 1:
            self._watch = Watch(self.facts.harmless, chunks, runs_alone=False)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around any run of chunks: give them their own attributes, and mend what a race did to a switch."""
        watch = self._watch
        settings = switches.read() if self._subject.is_cut and not self.is_serial else None
        try:
            with nullcontext() if watch is None else watch.installed():
                yield
        finally:
            if settings is not None:
                self._flipped += [n for n in switches.restore(settings) if not self._is_declared(n)]

    def giving_up_if_carried(self, work: Callable[[], None]) -> None:
        """Do some of a study's work, before any gradient. It may undo the step and raise `CarriedState`."""
        study = self.study
        assert study is not None
        # Replicas have agreed on the step's weight once the probe is over, and would not do so again.
        may_give_up = not (self._has_probed and self._has_loss and _is_in_a_group())
        try:
            work()
        except Exception as error:
            if not (may_give_up and (names := study.carrying(error))):
                raise
        else:
            if not (may_give_up and (names := study.carrying())):
                return
        self._note_carried(names, too_late=False)
        raise CarriedState

    def after_failure(self) -> None:
        """If a run raised because a chunk got another call's rows, have the next try run uncut."""
        if names := self._carrying():
            self._note_carried(names, too_late=True)

    def conclude(
        self, probe: Observations | None, others: Sequence[Observations], missed_draws: bool
    ) -> None:
        """Learn from a step whose forward passes have all run."""
        chunks = others if probe is None else [probe, *others]
        is_cut, overlapped = len(chunks) > 1, not self.is_serial
        study, watch, snapshot, warnings = self.study, self._watch, self._snapshot, self._warnings
        facts = replace(self.facts.merged(chunks, len(self._plan.stages)), missed_draws=missed_draws)
        shared: list[str] = []
        is_settled = study is None or is_cut
        if study is not None and is_cut:
            facts, shared, is_settled = self._judged(study, facts, others)
        elif is_cut and not facts.stateful:
            shared = self._late_changes(chunks, facts)
        carrying = self._carrying()
        partial_results = [] if watch is None else watch.settle()
        if carrying:
            self._note_carried(carrying, too_late=True)
        elif study is None and (shared or (overlapped and self._flipped)):
            self._cache.distrusted.add(self._key)  # and the next step studies it, as it may carry rows
            self._cache.forget(self._key)
        elif shared or self._flipped or facts.stateful:
            # State can carry a tensor anywhere, and a snapshot would never match.
            facts = replace(
                facts, stateful=True, writes_attributes=True, self_contained=frozenset(), harmless={}
            )
            self._cache.remember(self._key, Known(facts, None))
        elif is_settled and not facts.probe.loss.undecided:
            self._cache.remember(self._key, Known(facts, snapshot))
        self.facts = replace(
            self.facts, scratch=facts.scratch, harmless=facts.harmless, stateful=facts.stateful
        )
        self.study, self._snapshot, self._subject = None, None, self._subject._replace(layers=())

        if is_cut and not carrying and not traits(self._plan.schedule).is_serial:
            self._warn_of_lost_overlap(shared, overlapped)
        if partial_results and not self._has_loss:
            warnings.left_by_one_chunk(partial_results)

    def discard(self) -> None:
        """The facts have proved wrong: have the next such call probe again."""
        self._cache.forget(self._key)

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self.study = self._watch = None

    def _judged(
        self, study: Study, facts: ModelFacts, others: Sequence[Observations]
    ) -> tuple[ModelFacts, list[str], bool]:
        """The facts with the study's verdict, the names of what is shared, and whether that is final."""
        verdict, suspects = study.verdict(others, facts.checkpoints), self._cache.suspects
        # What the probe happened not to change was not watched. The next step can do that.
        unknown = {
            c.attribute.name for c in verdict.unwatched if c.attribute and study.can_watch(c.attribute)
        }
        unknown -= suspects
        shared = [c.name for c in verdict.unwatched if c.attribute is None or c.attribute.name not in unknown]
        suspects |= unknown | {attribute.name for attribute in verdict.harmless}
        study.snapshot.allow_writes_to(study.snapshot.touched_dicts())
        study.snapshot.is_expected = partial(is_expected, self._subject.declared, verdict.harmless)
        study.snapshot.accept()
        assert self._watch is not None
        self._watch.follow(verdict.harmless)
        facts = replace(
            facts,
            harmless=verdict.harmless,
            scratch=frozenset(verdict.scratch),
            self_contained=frozenset() if self._watch.crosses_layers() else facts.self_contained,
        )
        return facts, list(dict.fromkeys(verdict.shared + shared)), not unknown

    def _late_changes(self, chunks: Sequence[Observations], facts: ModelFacts) -> list[str]:
        if (snapshot := self._snapshot) is None:
            return []
        changes = [change for seen in chunks for change in seen.changed] + snapshot.changes()
        self._cache.suspects |= {change.attribute.name for change in changes if change.attribute}
        names = [change.name for change in changes] + (
            [] if self._watch is None else self._watch.disagreeing()
        )
        if not names:
            replays = facts.checkpoints or bool(self._plan.recomputed)
            names = [f"something in {t.name or 'its own attributes'}" for t in snapshot.put_back(replays)]
        return list(dict.fromkeys(names))

    def _warn_of_lost_overlap(self, shared: Sequence[str], overlapped: bool) -> None:
        warnings = self._warnings
        if shared and not (self._key in self._cache.distrusted and not overlapped):
            warnings.state(shared, overlapped)
        if self._flipped:
            warnings.switches(self._flipped, overlapped)
        if self.facts.probe.process_wide:
            warnings.process_wide(self.facts.probe.process_wide)
        if self._miss is not None and self._miss.is_chronic:
            warnings.probes_every_step([change.name for change in self._miss.changes])

    def _carrying(self) -> list[str]:
        if self.study is not None:
            return self.study.carrying()
        return [] if self._watch is None else self._watch.carrying()

    def _note_carried(self, names: Sequence[str], too_late: bool) -> None:
        if self.study is not None:
            self.study.roll_back()  # the uncut batch could not use what one chunk has left
        self._cache.carrying.add(self._kind)
        self._cache.forget(self._key)
        self._warnings.carried(names, too_late)

    def _is_declared(self, name: str) -> bool:
        return is_declared(name, self._subject.declared)

    def _leaves_the_host(self) -> bool:
        return any(stage.device.type != "cpu" for stage in self._plan.stages)


def _is_in_a_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _path_to_plan_for(visits: Sequence[int], stages: int) -> tuple[int, ...]:
    """Stages that the probe skipped, the next chunk may well visit."""
    if all(map(int.__lt__, visits, visits[1:])):
        return tuple(range(stages))
    return tuple(visits[: longest_path(stages)])
