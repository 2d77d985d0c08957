"""Train a model as a pipeline, and judge it against the whole batch on one device."""

import copy
import dataclasses
import enum
import functools
import itertools
import warnings
from unittest import mock

import torch

from pipehelper import Pipeline
from pipehelper.runtime.memory.parameters import ParameterStore
from tests.breadth.rows import own_loss
from tests.support import gradients

CHUNKS, STEPS = 4, 2  # the first step probes
TOLERANCE = 1e-3  # of a parameter's gradient, by norm
FLOOR = 1e-6  # of the whole gradient: one that is zero in theory, like a key's bias, is all rounding


class Verdict(enum.StrEnum):
    MATCHES = "matches"
    SERIAL = "matches, but warns that it runs serially"
    WARNED = "differs, and warns of it"
    RAISED = "raises"
    WRONG = "silently wrong"
    LEFT_OUT = "does not run unpipelined"


@dataclasses.dataclass
class Outcome:
    verdict: Verdict
    detail: str = ""
    warnings: list[str] = dataclasses.field(default_factory=list)
    path: list[int] = dataclasses.field(default_factory=list)  # the stages, in the order visited
    misplaced: list[str] = dataclasses.field(default_factory=list)  # untied weights that every step copies


def trial(model, batch, devices, compute_loss=own_loss, **options):
    """What becomes of `model` on `devices`. The outcome knows nothing of races."""
    reference, called = copy.deepcopy(model), []
    for name, module in reference.named_modules():
        module.forward = _noting(module.forward, name, called)  # hooks would miss `layer.forward(x)`
    loss = compute_loss(reference, copy.deepcopy(batch))
    loss.backward()
    expected = gradients(reference)

    faults, copied, value = [], set(), ParameterStore.value

    def spy(store, parameter, device, dtype):
        if parameter.device != device:
            copied.add(parameter)
        return value(store, parameter, device, dtype)

    with warnings.catch_warnings(record=True) as caught, mock.patch.object(ParameterStore, "value", spy):
        warnings.simplefilter("always")
        with Pipeline(model, devices, chunks=CHUNKS, timeout=60, **options) as pipe:
            for _ in range(STEPS):
                model.zero_grad()
                result = pipe.forward_backward(copy.deepcopy(batch), compute_loss)
                faults += differences(result.loss.cpu(), gradients(model), loss.detach(), expected)

    # pipehelper's warnings point at its caller.
    said = [str(warning.message) for warning in caught if warning.filename == __file__]
    said = [text for text in said if not text.startswith("Worker ")]  # the balance excuses no difference
    if faults:
        verdict = Verdict.WARNED if any("whole batch" in words for words in said) else Verdict.WRONG
    else:
        verdict = Verdict.SERIAL if any("one at a time" in words for words in said) else Verdict.MATCHES
    return Outcome(verdict, "; ".join(faults[:3]), said, _path(pipe.plan, called), _untied(model, copied))


def differences(loss, found, expected_loss, expected):
    """A line for the loss, and for each parameter's gradient, if it is not as expected."""
    faults = []
    if not torch.isclose(loss, expected_loss, rtol=1e-4, atol=0):
        faults.append(f"loss {loss:.6g}, not {expected_loss:.6g}")
    floor = FLOOR * torch.stack([g.norm() for g in expected.values() if g is not None]).norm()
    for name, wanted in expected.items():
        if (found[name] is None) != (wanted is None):
            faults.append(f"{name} has {'a' if wanted is None else 'no'} gradient")
        elif wanted is not None:
            error = (found[name] - wanted).norm()
            if not error <= TOLERANCE * wanted.norm() + floor:
                faults.append(f"{name} is off by {error / wanted.norm():.2%}")
    return faults


def _noting(forward, name, called):
    @functools.wraps(forward)
    def noted(*args, **kwargs):
        called.append(name)
        return forward(*args, **kwargs)

    return noted


def _path(plan, called):
    stages = {name: index for index, stage in enumerate(plan.stages) for name in stage.layers or stage.others}
    return [stage for stage, _ in itertools.groupby(stages[name] for name in called if name in stages)]


def _untied(model, parameters):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return sorted(names[parameter][0] for parameter in parameters if len(names[parameter]) == 1)
