"""Devices for the tests: virtual ones by default, real ones with ``--devices cuda:0,cuda:1``."""

import gc
import itertools
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

from tests import optional, vdev
from tests.self_link import self_links

ROOT = Path(__file__).parents[1]
ACCELERATORS = 4
WHY_NO_VDEV = pytest.StashKey[str]()

with suppress(ModuleNotFoundError):
    import hypothesis

    hypothesis.settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--devices", help="the accelerators to use, as in cuda:0,cuda:1; default: virtual ones")


def named_devices(config):
    return names.split(",") if (names := config.getoption("--devices")) else []


def pytest_configure(config):
    config.addinivalue_line("markers", "accelerators: runs on the cards that --devices names; set for you")
    config.addinivalue_line("markers", "distinct_devices(n): skips where --devices names fewer than n cards")
    torch.set_num_threads(1)
    names = named_devices(config)
    # Not in a fixture: autograd counts the devices once, at the first backward() of the process.
    if not names:
        try:
            vdev.install(8)
        except vdev.NoCompiler as error:
            config.stash[WHY_NO_VDEV] = str(error)
    elif names[0].startswith("vdev"):  # they stand in for the cards of a machine that has just these
        vdev.install(len(set(names)))
    else:  # the tests compare with the CPU, and TF32 keeps only three digits
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if 0 < len(set(names)) < ACCELERATORS:
        stack = ExitStack()
        stack.enter_context(self_links())
        config.add_cleanup(stack.close)


def pytest_pycollect_makemodule(module_path, parent):
    return optional.Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return optional.forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return optional.forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        optional.skip_if_absent(error.name)
        raise


def pytest_itemcollected(item):
    """Mark the tests that `--devices` moves to real cards, and skip those that need more than it names."""
    fixtures = getattr(item, "fixturenames", ())
    has_them = "accelerators" in fixtures
    if "devices" in fixtures and hasattr(item, "callspec"):
        has_them |= item.callspec.params.get("devices") == "accelerators"
    if not has_them or "virtual" in fixtures:
        return
    item.add_marker("accelerators")
    marker = item.get_closest_marker("distinct_devices")
    if marker is not None and 0 < len(set(named_devices(item.config))) < marker.args[0]:
        item.add_marker(pytest.mark.skip(f"needs {marker.args[0]} distinct devices"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """After an illegal access every later call of the process fails, so have xdist start a new one."""
    result = yield
    if hasattr(item.config, "workerinput") and item.get_closest_marker("accelerators"):
        try:
            for name in named_devices(item.config):
                torch.accelerator.synchronize(name)
        except RuntimeError:
            os._exit(1)
    return result


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Spares each `gc.collect()` of a file a walk over the libraries that have been imported by then."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def virtual(request):
    """The vdev module, for its log and faults. The test fails if it leaves a race behind."""
    if request.config.getoption("--devices"):
        pytest.skip("needs the default virtual devices, and --devices names others")
    if reason := request.config.stash.get(WHY_NO_VDEV, None):
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_HUB_KERNELS", "0")  # transformers refuses to look for some for these devices
        yield vdev
    fail_on_races()


def fail_on_races():
    gc.collect()  # a missing record_stream shows when the memory is freed
    for index in range(torch.accelerator.device_count()):
        vdev.set_capacity(index, 0)
        torch.accelerator.synchronize(index)
    if races := vdev.take_races():
        pytest.fail("\n".join(["The virtual devices saw races:", *dict.fromkeys(races)]), pytrace=False)


@pytest.fixture
def accelerators(request):
    """Four accelerators. Those of `--devices` repeat when there are fewer, and get links to themselves."""
    if not (names := named_devices(request.config)):
        request.getfixturevalue("virtual")
        return [torch.device("vdev", index) for index in range(ACCELERATORS)]
    if names[0].startswith("vdev"):
        request.addfinalizer(fail_on_races)
    return [torch.device(name) for name in itertools.islice(itertools.cycle(names), ACCELERATORS)]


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
