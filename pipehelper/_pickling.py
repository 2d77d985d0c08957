"""The pickled form of our objects, which users store inside their models and plans.

A pickle names `restore` and nothing else of ours, so classes may move and change. After moving one, correct
`_CLASSES`. After changing its fields, raise `_VERSION` and convert the older ones in `_upgrade`. This module
and `restore` must keep their names for ever.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_VERSION = 3

# The name under which each class is stored, and where it is now.
_CLASSES = {
    "costs": "schedules.costs.Costs",
    "footprint": "placement.memory.Footprint",
    "plan": "placement.plan.Plan",
    "stage": "placement.plan.Stage",
    "links": "runtime.memory.links.Links",
    "layer": "runtime.config.Layer",
    "batch norm": "runtime.layers.batch_norm.BatchNormForward",
    "embedding": "runtime.layers.embedding.EmbeddingForward",
    "linear": "runtime.layers.linear.LinearForward",
    "instrumentation": "runtime.instrument.instrumentation.Instrumentation",
    "wrapper": "runtime.instrument.wrappers.ModuleWrapper",
    "generate": "runtime.instrument.methods.Generate",
    "keep placement": "runtime.instrument.methods.KeepPlacement",
    "router": "parallel._Router",
    "move input": "helper.sequential.MoveInput",
    "return output": "helper.sequential.ReturnOutput",
}
_NAMES = {f"pipehelper.{path}": name for name, path in _CLASSES.items()}

# Version 1 named its classes directly. These are the modules of `runtime` that are gone since.
_VERSION_1_MODULES = {
    "batch_norm": {"BatchNormForward": "batch norm"},
    "embedding": {"EmbeddingForward": "embedding"},
    "gates": {"Door": "wrapper", "Gate": "wrapper"},
    "linear": {"LinearForward": "linear"},
    "links": {"Links": "links"},
    "wiring": {"Wiring": "instrumentation"},
}


class Stored:
    """A base for the classes in `_CLASSES`. Copies are made the same way as pickles."""

    def _fields(self) -> dict[str, Any]:
        return dict(vars(self))

    def _load(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def __reduce__(self) -> Any:
        if (name := _name_of(type(self))) is None:  # a user's subclass
            return super().__reduce__()
        # The fields come last, since they may lead back to this object.
        return restore, (_VERSION, name), (_VERSION, self._fields())

    def __setstate__(self, state: tuple[int, dict[str, Any]] | dict[str, Any]) -> None:
        version, fields = (1, state) if isinstance(state, dict) else state
        self._load(_upgrade(version, _name_of(type(self)), fields))


def restore(version: int, name: str) -> Any:
    """An empty object of the class that any release has stored under `name`. Its fields follow."""
    if version > _VERSION:
        raise ValueError(
            f"This was pickled by a newer pipehelper, in version {version} of its format, and this one reads "
            f"up to version {_VERSION}. Upgrade pipehelper."
        )
    return object.__new__(_class(name))


def _upgrade(version: int, name: str | None, fields: dict[str, Any]) -> dict[str, Any]:
    if version > 1:  # the fields that version 3 added have defaults in their classes
        return fields
    if name == "instrumentation":
        recomputes = fields["is_needed_directly"]  # it is true wherever some layer is recomputed
        return {"links": fields["links"], "stage_devices": fields["stage_devices"], "recomputes": recomputes}
    if name == "wrapper":
        layer = None
        if "stages" in fields:
            keys = ("name", "device", "stages", "opens", "recomputed", "has_uncast_weights")
            layer = _class("layer")(**{key: fields[key] for key in keys})
        kept = {key: fields[key] for key in ("_module", "replaced", "device", "weights_on")}
        return {**kept, "instrumentation": fields["wiring"], "layer": layer}
    return fields


def add_version_1_modules() -> None:
    """Let `pickle` find the classes of version 1 under their old names."""
    for name, classes in _VERSION_1_MODULES.items():
        module = ModuleType(f"pipehelper.runtime.{name}")
        vars(module)["__getattr__"] = partial(_version_1_class, classes)
        sys.modules[module.__name__] = module


def _version_1_class(classes: dict[str, str], attribute: str) -> type:
    if attribute not in classes:
        raise AttributeError(attribute)
    return _class(classes[attribute])


def _class(name: str) -> Any:
    module, _, attribute = _CLASSES[name].rpartition(".")
    return getattr(import_module(f"pipehelper.{module}"), attribute)


def _name_of(cls: type) -> str | None:
    return _NAMES.get(f"{cls.__module__}.{cls.__qualname__}")
