"""Refuse DistributedDataParallel around a pipelined model, where it would silently reduce nothing."""

from __future__ import annotations

import functools
import weakref

from torch import nn

WRAPPERS = nn.parallel.DistributedDataParallel | nn.DataParallel

_guarded: weakref.WeakKeyDictionary[object, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def refusal(wrapper: nn.Module) -> ValueError:
    return ValueError(
        f"{type(wrapper).__name__} expects one backward pass for each forward, so it cannot be combined with "
        "a Pipeline. Leave it out, and train replicas with Pipeline(model, process_group=group)."
    )


def guard(owner: object, model: nn.Module) -> None:
    """Until `owner` is released or dropped, wrapping `model` or a module that holds it raises."""
    _watch_registrations()
    _guarded[owner] = weakref.ref(model)  # weak, or a model that refers to its owner would never be freed


def release(owner: object) -> None:
    _guarded.pop(owner, None)


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_module_registration_hook(_check)


def _check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if not isinstance(parent, WRAPPERS) or child is None:
        return
    if set(child.modules()) & {model() for model in _guarded.values()}:
        raise refusal(parent)
