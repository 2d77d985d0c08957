"""What the wheel holds, and what importing it does."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Watches the import, and then a control that does all the forbidden things.
WATCH = """
import json, sys, threading, torch

def watch(code):
    modules, threads, calls = set(sys.modules), set(threading.enumerate()), set()

    def profile(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(("torch.accelerator", "torch.cuda", "torch.xpu")):
            calls.add(f"{module}.{frame.f_code.co_name}")

    sys.setprofile(profile)
    exec(code, {})
    sys.setprofile(None)
    return {
        "packages": sorted({name.partition(".")[0] for name in set(sys.modules) - modules}),
        "threads": [thread.name for thread in set(threading.enumerate()) - threads],
        "device calls": sorted(calls),
    }

control = '''
import iniconfig, threading, torch
threading.Thread(target=threading.Event().wait, daemon=True).start()
torch.accelerator.device_count()
'''
print(json.dumps([watch("from pipehelper import *"), watch(control)]))
"""


@pytest.fixture(scope="module")
def effects(run_python):
    imported, control = json.loads(run_python(WATCH).stdout)
    assert all(control.values()), f"the watch is blind: {control}"
    return imported


def test_importing_needs_only_torch(effects):
    assert set(effects["packages"]) - sys.stdlib_module_names - {"torch"} == {"pipehelper"}


def test_importing_starts_no_thread(effects):
    assert effects["threads"] == []


def test_importing_touches_no_device(effects):
    assert effects["device calls"] == []


def test_the_wheel_holds_every_file_of_the_package(run_python, tmp_path):
    package = shutil.copytree(
        ROOT / "pipehelper", tmp_path / "pipehelper", ignore=shutil.ignore_patterns("__pycache__", ".*")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    run_python("from setuptools import build_meta; build_meta.build_wheel('.')", cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {file.relative_to(tmp_path).as_posix() for file in package.rglob("*") if file.is_file()}
    assert "pipehelper/py.typed" in shipped
