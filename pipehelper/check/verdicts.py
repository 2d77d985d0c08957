"""What the check has found out about each kind of call, and for how long that holds."""

from __future__ import annotations

import enum
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pipehelper import _torch
from pipehelper.batch import Cut
from pipehelper.batch.tree import Path
from pipehelper.calls.kinds import magnitude
from pipehelper.check.formulas import Formulas
from pipehelper.check.joins import Rules
from pipehelper.check.layouts import Layout
from pipehelper.loss.candidates import Counts, Weighting, disagreement
from pipehelper.loss.weights import Weights


class Way(enum.Enum):
    """How to run a call."""

    CUT = enum.auto()
    INNER = enum.auto()  # whole, but for the calls of modules inside it, which have verdicts of their own
    WHOLE = enum.auto()
    UNCHECKED = enum.auto()  # as without the check, for which there was no room


@dataclass
class Fits:
    """The weightings of one loss. A batch without padding fits many, which a later batch may tell apart.

    Attributes:
        left: Those that have fitted every sample. The first is used.
        refuted: Those that have not.
        accepted: The `disagreement` of `left` that a check has failed to resolve, since rounding hid it.
    """

    left: list[Weighting]
    refuted: frozenset[Weighting]
    accepted: float = 0.0

    def weights(self, counts: Counts, pieces: Cut) -> Weights:
        return counts.weights(self.left[0], pieces)

    def disagreement(self, counts: Counts, pieces: Cut) -> float:
        """How far this batch tells them apart."""
        if (found := counts.count(self.left))[:1] != self.left[:1]:
            return 1.0
        weights = [counts.weights(each, pieces) for each in found]
        return disagreement(weights) if any(each.total for each in weights) else 0.0

    def are_in_doubt(self, counts: Counts, pieces: Cut) -> bool:
        return self.disagreement(counts, pieces) > max(1e-6, 2 * self.accepted)


@dataclass
class Verdict:
    """The outcome of checking one kind of call.

    Attributes:
        way: How to run it.
        cause: Why it is not simply cut, as a sentence.
        layout: How to cut its batch.
        fits: For each output that is a mean or a sum. A loss is the output at the empty path.
        rules: How to join its other outputs.
        default: What the pipeline would weigh its chunks by without the check, if that is known.
        inner: The names of the modules whose calls are cut inside it.
        is_opened: Whether only its decorators run whole, around the body of its forward.
        is_undecided: Whether the batch proved nothing, so that a later one must be checked.
        saw_zero_gradient: Whether a weight, such as an adapter's, hid what lies before it by being zero. Such
            a verdict is checked again, ever more rarely, as the weights move.
        formulas: Those of its loss.
        checks: How many checks in a row have been undecided.
        calls: How many calls have gone by it, and by those that it has replaced.
        due: The call at which it may expire.
        weights_digest: That of the model's weights when it was reached.
        settings: The digest of the model's switches when it was reached.
        is_reported: Whether the user has been told.
    """

    way: Way
    cause: str = ""
    layout: Layout = ()
    fits: Mapping[Path, Fits] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    default: Weighting | None = None
    inner: Iterable[str] = ()
    is_opened: bool = False
    is_undecided: bool = False
    saw_zero_gradient: bool = False
    formulas: Formulas = field(default_factory=Formulas)
    checks: int = 0
    calls: int = 0
    due: int = 1
    weights_digest: list[float] | None = None
    settings: Hashable = None
    is_reported: bool = False

    def succeed(self, earlier: Verdict | None, model: nn.Module) -> None:
        """Begin to serve, in the place of `earlier`."""
        if earlier is not None:
            self.calls, self.checks = earlier.calls, earlier.checks + earlier.is_undecided
            self.saw_zero_gradient |= earlier.saw_zero_gradient
            if earlier.formulas.was_too_late and self.way is not Way.CUT:
                self.cause += " It changed in the step before this one, whose gradient may be wrong."
            self.formulas = earlier.formulas
            self.formulas.accept()
        self.due = self.calls + 2**self.checks if self.is_undecided else max(1, 4 * self.calls)
        self.weights_digest = _weights_digest(model) if self.saw_zero_gradient else None

    def give_up(self, cause: str) -> None:
        """A later batch has broken the rules. That call runs uncut, and a later one is checked."""
        self.way, self.cause, self.is_undecided = Way.WHOLE, cause, True
        self.checks += 1
        self.due = self.calls + 2**self.checks - 1

    def has_expired(self, model: nn.Module) -> bool:
        if self.is_undecided or self.way is not Way.CUT:
            return self.is_undecided and self.calls >= self.due
        if self.saw_zero_gradient and self.calls >= self.due:
            self.due *= 2
            return self.formulas.has_changed or _weights_digest(model) != self.weights_digest
        return self.formulas.has_changed


def _weights_digest(model: nn.Module) -> list[float]:
    """It goes by values, since a fused optimizer leaves the version counters alone."""
    return [float(each.detach().sum()) for each in model.parameters() if each.requires_grad]


def settings_of(model: nn.Module, silenced: Container[nn.Module]) -> Hashable:
    """A digest of the switches on the model, such as its modes, adapters and hooks. A verdict rests on them.

    Of a number it takes only the `magnitude`, since counters and temperatures change at every step.
    `silenced` modules are in eval mode only for the time of a trial.
    """
    found: list[Any] = []
    objects: dict[int, Any] = {}
    for module in model.modules():
        (parameters, _), _, hooks = _torch.registries(module)
        found += type(module), module.training or module in silenced, *map(_kinds_of_hooks, hooks)
        found += (x is not None and x.requires_grad for x in parameters.values())
        for name, value in vars(module).items():
            if (kind := type(value)) in _SWITCHES:
                found.append(name == "training" or value)
            elif kind in _NUMBERS:
                found.append(magnitude(value))
            elif kind.__dictoffset__ and not isinstance(value, dict) and not callable(value):
                objects[id(value)] = value  # such as a configuration, which many modules share
    for values in map(vars, objects.values()):
        found += (
            x if type(x) in _SWITCHES else type(x) in _NUMBERS and magnitude(x) for x in values.values()
        )
    return hash(tuple(found))


def _kinds_of_hooks(hooks: Mapping[Any, Any]) -> Hashable:
    """transformers adds one more of the same hook whenever checkpointing is switched on again."""
    return len(hooks) and frozenset(getattr(hook, "__code__", type(hook)) for hook in hooks.values())


_SWITCHES, _NUMBERS = (bool, str, type(None)), (int, float)
