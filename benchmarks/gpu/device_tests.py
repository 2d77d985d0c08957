"""Runs the tests that take accelerators on the cards, in several processes."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

import pytest

from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, first_line, table, verbatim
from benchmarks.speed.machine import cores

_MOST_PROCESSES = 12  # each takes about a GiB of every card that it uses
_SECONDS_FOR_A_TEST = 90
_TOY_TESTS = ["tests/runtime/test_overlap.py"]
_MOST_ERRORS, _MOST_NAMES = 40, 3

_SELF_LINK = (
    "There is one device, so its stages send their input and its gradient over a link from the device to "
    "itself. That runs the link's stream, its events, `record_stream` and the order of their waits, beside "
    "the uploads and downloads. It does not run a copy between two cards or its fences, a change of the "
    "current device, the copies of masks and tied weights, or the code that brings tensors of two cards "
    "together."
)


def run(hardware: Hardware, report: Report) -> bool:
    if len(hardware.cards) == 1:
        report.add(_SELF_LINK)
    processes = 1 if hardware.is_toy else max(1, min(_MOST_PROCESSES, cores() * 3 // 4))
    tally = Tally(report)
    options = [
        *(_TOY_TESTS if hardware.is_toy else ["tests"]),
        f"--devices={','.join(map(str, hardware.cards[:4]))}",
        *("-m", "accelerators and not hub", "-p", "no:cacheprovider", "--tb=short", "-q"),
        *("-n", str(processes), "--dist=worksteal", "--continue-on-collection-errors"),
        # A thread that waits in the driver hears no signal, so a test that hangs ends its process instead.
        *(f"--timeout={_SECONDS_FOR_A_TEST}", "--timeout-method=thread"),
    ]
    status = pytest.main(options, plugins=[tally])
    report.add(*tally.blocks())
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        report.add(f"**pytest stopped with status {int(status)}.** It needs pytest-xdist and pytest-timeout.")
    return status == pytest.ExitCode.OK


class Tally:
    """A pytest plugin that keeps the report up to date, since the run may be stopped at any moment."""

    def __init__(self, report: Report) -> None:
        self._report, self._saved_at = report, 0.0
        self._left: set[str] = set()
        self._passed: set[str] = set()
        self._failed: dict[str, str] = {}  # the first line of each one's first error
        self._skipped: dict[str, str] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._left = set(ids).difference(self._passed, self._failed, self._skipped)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def blocks(self) -> list[str]:
        counts = len(self._passed), len(self._failed), len(self._skipped), len(self._left)
        blocks = [table(("Passed", "Failed", "Skipped", "Not reached"), [counts])]
        if self._failed:
            blocks += ["Failures, by the first line of their error:", verbatim(self._failures())]
        if reasons := Counter(self._skipped.values()).most_common():
            lines = (f"{count:4}  {reason}" for reason, count in reasons)
            blocks += [
                "Skips. The files that could not be imported count once for each package:",
                verbatim(lines),
            ]
        return blocks

    def _note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        name = report.nodeid
        self._left.discard(name)
        self._passed.discard(name)  # a test that has passed may still fail in its teardown
        if report.failed:
            print(f"\nFAILED {name}\n{report.longreprtext}")  # pytest itself prints these only at its end
            self._failed.setdefault(name, _error_of(report))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._skipped[name] = reason.removeprefix("Skipped: ").partition(": No module named")[0]
        else:
            self._passed.add(name)
        if report.failed or time.monotonic() - self._saved_at > 1:
            self._report.draft(*self.blocks())
            self._saved_at = time.monotonic()

    def _failures(self) -> list[str]:
        tests = defaultdict(list)
        for name, error in sorted(self._failed.items()):
            tests[error].append(name)
        lines = []
        for error, names in sorted(tests.items(), key=lambda item: -len(item[1]))[:_MOST_ERRORS]:
            lines += [error, *(f"    {name}" for name in names[:_MOST_NAMES])]
            lines += [f"    and {len(names) - _MOST_NAMES} more"] * (len(names) > _MOST_NAMES)
        return lines + ["The log has the other errors."] * (len(tests) > _MOST_ERRORS)


def _error_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if (crash := getattr(report.longrepr, "reprcrash", None)) is not None:
        return first_line(crash.message)
    text = str(report.longrepr)
    if "crashed while running" in text:  # xdist's words, which name the test and so would not group
        return f"Its process died, or it took more than {_SECONDS_FOR_A_TEST} s."
    return first_line(next((line[1:] for line in text.splitlines() if line.startswith("E ")), text))
