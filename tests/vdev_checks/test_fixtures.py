"""The fixtures fail, skip and switch devices when they should. Each test here starts a pytest of its own."""

import pytest

RACY = """
import torch

def test_racy(accelerators):
    x = torch.ones(2, device=accelerators[0])
    with torch.Stream(accelerators[0]):
        x + 1

def test_next(accelerators):
    pass
"""

IN_AND_OUT_OF_CI = """
import pytest

@pytest.mark.parametrize("ci", ["true", "false"])
def test_it(request, monkeypatch, ci):
    monkeypatch.setenv("CI", ci)
    request.getfixturevalue("accelerators")
"""

ON_REAL_DEVICES = """
def test_devices(accelerators):
    assert list(map(str, accelerators)) == ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]

def test_virtual(virtual):
    raise AssertionError
"""


@pytest.fixture
def run_pytest(run_python, tmp_path):
    def run(source, *options, **env):
        (tmp_path / "test_it.py").write_text(source)
        arguments = ["-m", "pytest", "-p", "tests.conftest", "-q", "-ra", *options]
        return run_python(arguments, cwd=tmp_path, env=env, check=False).stdout

    return run


def test_a_race_fails_the_test_that_made_it(virtual, run_pytest):
    report = run_pytest(RACY)
    assert "missing wait" in report
    assert "ERROR test_it.py::test_racy" in report
    assert "2 passed, 1 error" in report


def test_a_missing_compiler_is_a_skip_but_in_ci_a_failure(run_pytest, tmp_path):
    report = run_pytest(IN_AND_OUT_OF_CI, CXX="absent++", VDEV_CACHE=str(tmp_path))
    assert "need a C++20 compiler" in report
    assert "FAILED test_it.py::test_it[true]" in report
    assert "1 failed, 1 skipped" in report


def test_the_devices_option(run_pytest):
    assert "1 passed, 1 skipped" in run_pytest(ON_REAL_DEVICES, "--devices=cuda:0,cuda:1")
