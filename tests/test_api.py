"""The public names and their signatures. A program written against these must keep working.

After adding to them, record the new state with `python -m tests.test_api`. No line may go or change.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

RECORD = Path(__file__).with_name("api.txt")
MODULES = ["", ".schedules", ".integrations.apex", ".integrations.distributed", ".integrations.transformers"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.ismodule(value):
        own = [key for key, x in vars(value).items() if getattr(x, "__module__", None) == value.__name__]
        for member in sorted(getattr(value, "__all__", (key for key in own if not key.startswith("_")))):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield from describe_class(name, value)
    else:
        yield name + (signature(value) if callable(value) else "")


def describe_class(name, cls):
    yield name if issubclass(cls, enum.Enum) else name + signature(cls)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pipehelper")]
    members = {member for base in ours for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(members):
        if not member.startswith("_") or member in ("__call__", "__enter__", "__bool__", "__iter__"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}" + (signature(value) if callable(value) else "")


def public_api():
    modules = [importlib.import_module(f"pipehelper{suffix}") for suffix in MODULES]
    return [line for module in modules for line in describe(module.__name__, module)]


def test_the_public_api_is_the_recorded_one():
    assert public_api() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(public_api()) + "\n")
