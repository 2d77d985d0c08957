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
import pytest

@pytest.mark.distinct_devices(3)
def test_three(accelerators):
    raise AssertionError

def test_without_devices():
    raise AssertionError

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
    report = run_pytest(ON_REAL_DEVICES, "--devices=cuda:0,cuda:1", "-m", "accelerators")
    assert "1 passed, 1 skipped, 2 deselected" in report
    assert "needs 3 distinct devices" in report


@pytest.mark.parametrize(("ci", "outcome"), [("false", "2 skipped, 1 error"), ("true", "1 failed, 2 errors")])
def test_an_absent_package_is_a_skip_but_in_ci_a_failure(run_pytest, tmp_path, ci, outcome):
    (tmp_path / "test_top.py").write_text("import absent_package")
    (tmp_path / "test_wrong.py").write_text("import torch.absent_module")
    source = "import pytest\ndef test_inside(): pytest.importorskip('absent_package')"
    assert outcome in run_pytest(source, "--continue-on-collection-errors", CI=ci)
