"""Compile the backend once per (source, torch build); needs only a C++20 compiler."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent


class NoCompiler(RuntimeError):
    """The backend is not built yet and there is nothing to build it with."""


def compiler():
    name = os.environ.get("CXX", "g++")
    if path := shutil.which(name):
        return path
    raise NoCompiler(
        f"virtual devices need a C++20 compiler, and {name!r} was not found: install it or set CXX"
    )


def library() -> Path:
    sources = sorted(HERE.glob("*.cpp"))
    flags = [
        "-std=c++20",
        "-O1",
        "-fPIC",
        "-shared",
        "-w",
        "-s",
        f"-I{TORCH / 'include'}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
    ]
    key = hashlib.sha256(repr((torch.__version__, torch.version.git_version, flags)).encode())
    for source in sources:
        key.update(source.read_bytes())
    cache = Path(os.environ.get("VDEV_CACHE", HERE.parents[1] / "build" / "vdev"))
    target = cache / f"vdev-{key.hexdigest()[:16]}.so"
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel drops it if we are killed
            if not target.exists():
                partial = target.with_suffix(".partial")
                subprocess.run(
                    [
                        compiler(),
                        *flags,
                        *map(str, sources),
                        "-o",
                        str(partial),
                        f"-L{TORCH / 'lib'}",
                        "-lc10",
                        "-ltorch_cpu",
                    ],
                    check=True,
                )
                partial.rename(target)
    return target
