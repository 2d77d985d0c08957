"""Which of the things that a call changes may be left to overlapping chunks, and under what rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.runtime.state.carried import holds_rows
from pipehelper.runtime.state.operands import Operands, Use
from pipehelper.runtime.state.snapshot import Change, How
from pipehelper.runtime.state.views import History, Rule
from pipehelper.runtime.state.walk import Attribute, Walk


@dataclass
class Verdict:
    """What chunks that ran one at a time have shown.

    Attributes:
        harmless: The attributes that cost no overlap.
        shared: The names of the changes that do.
        unwatched: The changes of which nothing can be said, since nobody watched their attributes.
        scratch: The names of the attributes that each chunk set without using what it found there.
    """

    harmless: dict[Attribute, Rule] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)
    unwatched: list[Change] = field(default_factory=list)
    scratch: set[str] = field(default_factory=set)


def judge(
    changes: Iterable[Change], histories: Mapping[Attribute, History], operands: Operands, checkpoints: bool
) -> Verdict:
    """The first view of each history is the probe's, whose reads nobody saw."""
    verdict = Verdict()
    grouped: defaultdict[Attribute, list[Change]] = defaultdict(list)
    for change in changes:
        if change.attribute is not None and change.attribute in histories:
            grouped[change.attribute].append(change)
        else:
            verdict.unwatched.append(change)
    uses: defaultdict[Attribute | None, list[Use]] = defaultdict(list)
    for use in operands.uses.values():
        for place in use.places if use.visits or use.may_be_saved else ():
            uses[place.attribute].append(use)

    for attribute, history in histories.items():
        hows = {change.how for change in grouped[attribute]}
        if not hows and not any(view.own for view in history.views[1:]):
            continue  # it was built on first use, or this kind of call leaves it alone
        home = history.rule.home
        # A replay rewinds the modules of its layer for a while, and only that layer's turn keeps others away.
        is_rewound = (
            home is not None and (home.recomputed or checkpoints) and isinstance(history.owner, nn.Module)
        )
        if hows <= {How.SET}:
            rule = _private_rule(history, is_rewound, operands)
            if _is_scratch(history, operands):
                verdict.scratch.add(attribute.name)
        else:
            rule = _ordered_rule(history, is_rewound, hows, uses[attribute])
        if rule is None or any(view.wrote_in_backward for view in history.views):
            verdict.shared += [change.name for change in grouped[attribute]] or [attribute.name]
        else:
            verdict.harmless[attribute] = rule
    return verdict


def _private_rule(history: History, is_rewound: bool, operands: Operands) -> Rule | None:
    """For an attribute that is only ever assigned, so that each chunk can have a value of its own."""
    views = history.views[1:]
    writes = [view.own for view in views if view.own is not None]
    if history.is_spoilt or not writes or (is_rewound and any(view.wrote_elsewhere for view in views)):
        return None
    reads = [visit for view in views for visit in view.inherited.values()]
    # The chunk before has finished the visit that a chunk is in, but perhaps no later one.
    is_in_time = not reads or max(write.visit for write in writes) <= min(reads)
    is_put_back = all(write.equals(history.start) for write in writes) and not (reads and is_in_time)
    # Qwen-VL asks whether `rope_deltas` is None, and a chunk without images may ask before it has been set.
    is_glanced_at = not (is_in_time or is_put_back) and all(
        _is_only_glanced_at(x, operands) for x in (history.start.value, history.latest)
    )
    if not (is_in_time or is_put_back or (is_glanced_at and history.latest is not None)):
        return None
    is_total = bool(reads) and id(history.start.value) in operands.used  # each chunk adds to the last one's
    left = [] if is_put_back or is_total else _tensors_in(history)
    # Positions and lengths often pass through Python's numbers, which hides that they come from the batch.
    results = [x for x in left if operands.comes_from_batch(x) or x.dtype is torch.long]
    return replace(
        history.rule,
        is_put_back=is_put_back,
        is_glanced_at=is_glanced_at,
        is_joined=bool(results),
        is_partial=any(result.is_floating_point() for result in results),
    )


def _ordered_rule(history: History, is_rewound: bool, hows: set[How], uses: list[Use]) -> Rule | None:
    """For a value that all chunks change in place, which is right if a single visit makes all use of it."""
    views, home = history.views[1:], history.rule.home
    visits = {visit for user in (*views, *uses) for visit in user.visits}  # type: ignore[attr-defined]
    if len(visits) != 1 or any(view.read_in_backward for view in views):
        return None
    if How.WRITTEN in hows and any(use.may_be_saved for use in uses):
        return None
    stays_home = home is not None and not any(view.read_elsewhere or view.wrote_elsewhere for view in views)
    if is_rewound and not stays_home:
        return None
    # Nothing shows who uses a container once it has been fetched, so only a layer's own statistics pass.
    if How.ITEMS in hows and not (
        stays_home and any(view.visits for view in views) and _holds_only_statistics(history)
    ):
        return None
    return Rule(home, is_private=False)


def _holds_only_statistics(history: History) -> bool:
    return not any(
        x.requires_grad or any(holds_rows(x, view.rows) for view in history.views)
        for x in _tensors_in(history)
    )


def _tensors_in(history: History) -> list[Tensor]:
    found = (place.value for place in Walk().add_shallowly([history.latest]).places)
    return [value for value in found if isinstance(value, Tensor)]


def _is_scratch(history: History, operands: Operands) -> bool:
    views = history.views[1:]
    is_inherited = any(view.inherited for view in views)
    is_unused = _is_only_glanced_at(history.start.value, operands)
    return not is_inherited or (all(view.own for view in views) and is_unused)


def _is_only_glanced_at(value: Any, operands: Operands) -> bool:
    if isinstance(value, Tensor):
        return not value.is_floating_point() and id(value) not in operands.used
    return value is None
