"""Compiles csrc/ once for each version of it and of torch. Needs only a C++20 compiler."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent / "csrc"
CACHE = Path(__file__).parents[2] / "build" / "vdev"
TORCH = Path(torch.__file__).parent
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-shared", "-s"]


class NoCompiler(RuntimeError):
    """The backend is not built yet, and there is nothing to build it with."""


def shared_library():
    """Return the path of the built backend. Of several processes, one builds it and the others wait."""
    cache = Path(os.environ.get("VDEV_CACHE", CACHE))
    target = cache / f"vdev-{_fingerprint()}.so"
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not target.exists():
                partial = target.with_suffix(".partial")
                _compile(partial)
                partial.rename(target)
    return target


def _fingerprint():
    digest = hashlib.sha256(repr((torch.__version__, torch.version.git_version, FLAGS)).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(output):
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise NoCompiler(f"virtual devices need a C++20 compiler: install {compiler}, or name another in CXX")
    headers = ["-isystem", TORCH / "include", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(
        [compiler, *FLAGS, *headers, SOURCES / "backend.cpp", "-o", output, *libraries], check=True
    )
