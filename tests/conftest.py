"""Devices for the tests: virtual ones by default, real ones with ``--devices cuda:0,cuda:1``."""

import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from tests import vdev

ROOT = Path(__file__).parents[1]
WHY_NO_VDEV = pytest.StashKey[str]()

hypothesis.settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--devices", help="real accelerators to use for the virtual ones, as in cuda:0,cuda:1")


def pytest_configure(config):
    torch.set_num_threads(1)
    # Not in a fixture: autograd counts the devices once, at the first backward() of the process.
    if not config.getoption("--devices"):
        try:
            vdev.install(8)
        except vdev.NoCompiler as error:
            config.stash[WHY_NO_VDEV] = str(error)


def pytest_collection_finish():
    gc.freeze()  # spares every later gc.collect() a walk over torch and transformers


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def virtual(request):
    """The vdev module, for its log and faults. The test fails if it leaves a race behind."""
    if request.config.getoption("--devices"):
        pytest.skip("needs virtual devices, and --devices names real ones")
    if reason := request.config.stash.get(WHY_NO_VDEV, None):
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    yield vdev
    gc.collect()  # a missing record_stream shows when the memory is freed
    for index in range(torch.accelerator.device_count()):
        vdev.set_capacity(index, 0)
        torch.accelerator.synchronize(index)
    if races := vdev.take_races():
        pytest.fail("\n".join(["The virtual devices saw races:", *dict.fromkeys(races)]), pytrace=False)


@pytest.fixture
def accelerators(request):
    """Four accelerators. Real ones repeat when there are fewer."""
    if names := request.config.getoption("--devices"):
        return [torch.device(name) for name in itertools.islice(itertools.cycle(names.split(",")), 4)]
    request.getfixturevalue("virtual")
    return [torch.device("vdev", index) for index in range(4)]


@pytest.fixture(params=["cpu", "accelerators"])
def devices(request):
    """Four CPU workers, and then four accelerators."""
    return [torch.device("cpu")] * 4 if request.param == "cpu" else request.getfixturevalue("accelerators")


@pytest.fixture(scope="session")
def run_python():
    """Run source code, or Python with a list of arguments, in a process that has no virtual devices.

    Returns the ``CompletedProcess``, with text in ``stdout`` and ``stderr``. A non-zero exit fails the
    test unless ``check=False``. ``env`` adds to the environment; other options go to ``subprocess.run``.
    """

    def run(program, *, check=True, env=None, timeout=240, **options):
        arguments = ["-c", program] if isinstance(program, str) else program
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        if check and done.returncode:
            pytest.fail(f"Python exited with {done.returncode}:\n{done.stdout}\n{done.stderr}")
        return done

    return run
