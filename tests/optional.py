"""Packages that a machine may lack. Their tests skip, except with ``CI=true``, where they fail."""

import importlib.util
import os

import pytest

_OURS = ("pipehelper", "tests", "benchmarks", "examples")
_ABSENT = "could not import"  # the words of `pytest.importorskip`


class Module(pytest.Module):
    """A test file, which skips as a whole if it imports an absent package at its top."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                skip_if_absent(error.__cause__.name)
            raise


def skip_if_absent(name):
    """Given the name of a module that could not be imported."""
    # A dotted name means that the package is there, and that the test is wrong about it.
    if name and "." not in name and name not in _OURS and importlib.util.find_spec(name) is None:
        pytest.skip(f"{_ABSENT} {name!r}")


def forbid_skip_in_ci(report):
    """Turn the report of a test or file that lacked a package into a failure."""
    reason = report.longrepr[2] if report.skipped and isinstance(report.longrepr, tuple) else ""
    if os.environ.get("CI") == "true" and _ABSENT in reason:
        report.outcome = "failed"
        report.longrepr = f"{reason}\nCI must run every test. Add the package to `test` in setup.cfg."
    return report
