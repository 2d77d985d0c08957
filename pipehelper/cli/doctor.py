"""`pipehelper doctor`: check this machine, and print what a bug report needs as plain text."""

from __future__ import annotations

import argparse
import copy
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from itertools import permutations

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # the report says if it is missing
    import torch

from pipehelper import Pipeline, __version__
from pipehelper.cli.arguments import device_list
from pipehelper.cli.demo_model import TOLERANCE, LanguageModel, gradient_difference
from pipehelper.placement.devices import CPU, resolve_devices
from pipehelper.placement.plan import counted
from pipehelper.placement.sizes import format_size
from pipehelper.runtime.memory.links import Link

PAYLOAD_BYTES = 16 * 2**20

_TIMED_COPIES = 3
_PACKAGES = ("transformers", "accelerate", "peft", "numpy")
# Named one by one, since the rest of the environment may hold secrets and this report is for posting.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "OMP_NUM_THREADS",
)


class _CheckFailed(Exception):
    """A check ran to its end, and found something wrong."""


class _Report:
    """Prints as it goes: if a driver hangs or crashes, the last line says where."""

    def __init__(self) -> None:
        self.problems: list[str] = []

    def section(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def check(self, subject: str, examine: Callable[[], object]) -> None:
        print(f"  {subject:20} ", end="", flush=True)
        try:
            with warnings.catch_warnings(record=True) as caught:
                outcome = str(examine())
        except Exception as error:  # one failure must not hide the checks that follow
            self.problems.append(subject)
            cause = str(error) if isinstance(error, _CheckFailed) else f"{type(error).__name__}: {error}"
            outcome = " ".join(["FAILED:", *cause.split(), *getattr(error, "__notes__", ())])
        print(outcome, *(f"    warning: {warning.message}" for warning in caught), sep="\n", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument(
        "--devices", type=device_list, metavar="LIST", help="such as cuda:0,cuda:1; default: all of them"
    )


def run(args: argparse.Namespace) -> int:
    """Print the report. The status is 1 if any check failed."""
    workers = args.devices or resolve_devices()
    devices = list(dict.fromkeys([CPU, *workers]))
    report = _Report()
    print("pipehelper doctor")

    report.section("Versions")
    for name, version in _versions().items():
        print(f"  {name:20} {version}")

    report.section("Devices")
    for device in devices:
        report.check(str(device), partial(_describe, device))

    report.section("Links")
    for source, target in permutations(devices, 2):
        report.check(f"{source} -> {target}", partial(_examine_link, source, target))
    if len(devices) == 1:
        print("  none: CPU workers share their memory")

    report.section(f"Training on {', '.join(map(str, workers))}")
    report.check("pipelined step", partial(_examine_step, workers))

    found = f"{counted(len(report.problems), 'problem')} found: {', '.join(report.problems)}."
    print(f"\n{found if report.problems else 'No problems found.'}")
    return 1 if report.problems else 0


def _versions() -> dict[str, str]:
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    versions = {
        "pipehelper": __version__,
        "Python": f"{platform.python_version()} ({platform.python_implementation()})",
        "system": platform.platform(),
        "torch": torch.__version__,
        **{name: version for name, version in toolkits.items() if version},
    }
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions | {name: repr(os.environ[name]) for name in _VARIABLES if name in os.environ}


def _describe(device: torch.device) -> str:
    if device == CPU:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        facts = [platform.machine(), counted(cores, "core"), counted(torch.get_num_threads(), "torch thread")]
        if hasattr(os, "sysconf"):
            facts.append(f"{format_size(os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE'))} of memory")
        return ", ".join(facts)
    backend = torch.get_device_module(device)
    name = backend.get_device_name(device.index) if hasattr(backend, "get_device_name") else device.type
    torch.ones(1, device=device).add_(1).item()  # fails where this build of torch has no kernels for the card
    try:
        free, total = torch.accelerator.get_memory_info(device)
    except RuntimeError:  # not every backend reports its memory
        return f"{name}, memory unknown"
    return f"{name}, {format_size(free)} free of {format_size(total)}"


def _examine_link(source: torch.device, target: torch.device) -> str:
    link = Link(source, target)
    if (rate := _bandwidth(link)) is not None:
        return f"ok, {format_size(rate)}/s"
    if CPU in (source, target):
        raise _CheckFailed("copies arrive corrupted. Do not train on this device.")
    link.through_host = True
    if (rate := _bandwidth(link)) is None:
        raise _CheckFailed("copies arrive corrupted, even through the host.")
    raise _CheckFailed(
        f"direct copies arrive corrupted; through the host they are intact, at {format_size(rate)}/s. "
        "Disable peer-to-peer access, or check the IOMMU and ACS settings."
    )


def _bandwidth(link: Link) -> float | None:
    """Bytes a second, or None if the pipeline's own small probe or any large copy arrives changed."""
    if not link.is_faithful():
        return None
    seconds = []
    for attempt in range(1 + _TIMED_COPIES):
        # The values change each time. Otherwise a copy that did nothing could pass, by reusing the memory
        # that holds the previous copy.
        pattern = torch.arange(PAYLOAD_BYTES // 4, dtype=torch.int32) + attempt + 1
        payload = pattern.to(link.source)
        _wait_for(link.source)
        start = time.perf_counter()
        copies, arrival = link.start([payload], None)
        link.finish(copies, arrival)
        _wait_for(link.target)
        seconds.append(time.perf_counter() - start)
        if not torch.equal(copies[0].cpu(), pattern):
            return None
    return PAYLOAD_BYTES / statistics.median(seconds[1:])  # the first copy also allocates


def _wait_for(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.synchronize(device)


def _examine_step(devices: Sequence[torch.device]) -> str:
    torch.manual_seed(0)
    vocabulary, length, chunks = 64, 8, len(devices) + 1
    unsplit = LanguageModel(vocabulary, length, width=32, layers=len(devices))
    ids, labels = torch.randint(vocabulary, (2, 2 * chunks + 1, length))
    model, balance = copy.deepcopy(unsplit), [1] * len(devices)
    with Pipeline(model, devices, chunks=chunks, balance=balance, timeout=60) as pipe:
        difference = gradient_difference(pipe, unsplit, {"ids": ids, "labels": labels})
    figures = f"largest relative difference {difference:.1e}, limit {TOLERANCE:.0e}"
    if not difference <= TOLERANCE:
        raise _CheckFailed(f"the gradients differ from the unsplit model's on the CPU ({figures})")
    return f"ok, the gradients match the unsplit model's on the CPU ({figures})"
