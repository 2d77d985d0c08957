"""The public names and their signatures. A program written against these must keep working.

After adding to them, record the new state with `python -m tests.test_api`. No line may go or change.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import typing
from pathlib import Path

from pipehelper import Plan, Profile, StepResult, Verification
from pipehelper.placement.memory import Footprint
from pipehelper.placement.plan import Stage

RECORD = Path(__file__).with_name("api.txt")
INTEGRATIONS = ["apex", "diffusers", "distributed", "transformers"]
MODULES = ["", ".schedules", *(f".integrations.{name}" for name in INTEGRATIONS)]
PARTS = {"pipehelper.Plan.stages[i]": Stage, "pipehelper.Plan.memory[i]": Footprint}
ONLY_READ = {Plan, Profile, StepResult, Verification, Stage, Footprint}  # their constructors are private


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.ismodule(value):
        own = [key for key, x in vars(value).items() if getattr(x, "__module__", None) == value.__name__]
        for member in sorted(getattr(value, "__all__", (key for key in own if not key.startswith("_")))):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif typing.get_origin(value):  # an alias of a type
        yield name
    elif inspect.isclass(value):
        yield from describe_class(name, value)
    else:
        yield name + (signature(value) if callable(value) else "")


def documented_attributes(cls):
    section = re.search(r"^Attributes:\n((?: .*\n?)+)", inspect.cleandoc(cls.__doc__ or ""), re.MULTILINE)
    return re.findall(r"^    (\w+):", section[1], re.MULTILINE) if section else []


def describe_class(name, cls):
    yield name if issubclass(cls, enum.Enum) or cls in ONLY_READ else name + signature(cls)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pipehelper")]
    members = {member for base in ours for member in vars(base)}
    members |= {member for base in ours for member in documented_attributes(base)}
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(members):
        if not member.startswith("_") or member in ("__call__", "__enter__", "__bool__", "__iter__"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}" + (signature(value) if callable(value) else "")


def public_api():
    modules = [importlib.import_module(f"pipehelper{suffix}") for suffix in MODULES]
    named = {module.__name__: module for module in modules} | PARTS
    return [line for name, value in named.items() for line in describe(name, value)]


def test_the_public_api_is_the_recorded_one():
    assert public_api() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(public_api()) + "\n")
