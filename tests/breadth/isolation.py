"""Try one class in a process of its own, so that a crash, a hang or a huge model costs only that class."""

import copy
import dataclasses
import gc
import multiprocessing
import resource
import traceback
from pathlib import Path

import torch
from torch.utils import _pytree

from tests import vdev
from tests.breadth.cases import build_case
from tests.breadth.checked import Finding, checked_trial, expectations, rows_are_independent
from tests.breadth.models import DoesNotRun, build
from tests.breadth.slices import LATE_LIMITS, Slicing, sliced_trial
from tests.breadth.trial import Outcome, Verdict, trial

DEVICES = [f"vdev:{index}" for index in range(4)]
PATIENCE, MOST_BYTES = 300, 8 * 2**30  # seconds; the check's passes are slow on a busy machine


def isolated(attempt, *arguments):
    """The last of the reports that `attempt` yields in a child, so a crash is put down to its phase."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work():
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        vdev.install(len(DEVICES))  # not before the fork: it starts autograd's threads
        for report in attempt(*arguments):
            sender.send(report)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(PATIENCE)
    child.kill()
    reports = []
    while receiver.poll():
        reports.append(receiver.recv())
    if not reports:
        raise SystemExit("The virtual devices could not be installed.")
    return reports[-1]


def attempt_unchecked(name):
    return _attempt(name, Outcome, lambda model, batch: trial(model, batch, DEVICES))


def attempt_sliced(name):
    return _attempt(name, Slicing, lambda model, _: sliced_trial(model, DEVICES), LATE_LIMITS)


def _attempt(name, report, run, first=None):
    yield report(Verdict.LEFT_OUT, "it crashed or hung")
    try:
        model, batch = build(name, first)
    except DoesNotRun as error:
        yield report(Verdict.LEFT_OUT, str(error))
        return
    yield report(Verdict.RAISED, "it crashed or hung")
    try:
        outcome = _judge(
            lambda: run(copy.deepcopy(model), batch),
            {"in float64": lambda: run(copy.deepcopy(model).double(), _doubled(batch))},
        )
    except Exception as error:
        outcome = report(Verdict.RAISED, _describe(error))
    yield outcome


def attempt_checked(task, name):
    yield Finding(Verdict.LEFT_OUT, "it crashed or hung")
    try:
        case = build_case(task, name)
        expected, independent = expectations(case), rows_are_independent(case)
    except Exception as error:
        yield Finding(Verdict.LEFT_OUT, str(error) if isinstance(error, DoesNotRun) else _describe(error))
        return
    yield Finding(Verdict.RAISED, "it crashed or hung", independent)
    retries = {
        "in float64": lambda: _checked_in_float64(case),
        # Some losses cannot run in float64, and a device may round otherwise than the CPU.
        "against one virtual device": lambda: checked_trial(case, expectations(case, DEVICES[0]), DEVICES),
    }
    try:
        finding = _judge(lambda: checked_trial(case, expected, DEVICES), retries)
    except Exception as error:
        finding = Finding(Verdict.RAISED, _describe(error))
    yield dataclasses.replace(finding, independent=independent)


def _checked_in_float64(case):
    case = dataclasses.replace(case, model=copy.deepcopy(case.model).double(), batches=_doubled(case.batches))
    return checked_trial(case, expectations(case), DEVICES)


def _judge(run, retries):
    """Rounding that tips one ReLU can move a gradient by percents. So a difference must survive `retries`."""
    report = run()
    for how, retry in retries.items():
        if report.verdict is not Verdict.WRONG:
            break
        try:
            if (again := retry()).verdict not in (Verdict.WRONG, Verdict.LEFT_OUT):
                report = dataclasses.replace(again, detail=f"{how}; at first, {report.detail}")
        except Exception as error:  # an error here must not hide that the result was wrong
            report.detail += f"; {how}, {_describe(error)}"
    gc.collect()  # some races show only when memory is freed
    if races := vdev.take_races():
        report = dataclasses.replace(report, verdict=Verdict.WRONG, detail=races[0])
    return report


def _doubled(batch):
    return _pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, batch)


def _describe(error):
    where = traceback.extract_tb(error.__traceback__)
    place = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in where[:-6:-1])
    return f"{type(error).__name__}: {error} ({place})"
