"""Save all that a training run needs in one ordinary PyTorch file, and resume from it."""

from __future__ import annotations

import copy
import io
import os
import pickle
import random
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipehelper._files import replacing
from pipehelper.batch import map_tensors
from pipehelper.placement.devices import accelerators
from pipehelper.runtime.engine import open_engine_of

_HEADER = "pipehelper"
_VERSION = 1


def save_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Save named objects and the random generators. A save that fails or is killed leaves the last one whole.

    The file is a `torch.save` of a dict with these names, and loads with `weights_only=True`.

    Args:
        path: The file to write. Missing folders are made.
        **objects: Anything with `state_dict` (a model, optimizer, scaler, scheduler or batch size), a
            `torch.Generator`, or a plain value such as the step.

    Raises:
        TypeError: A value could not be loaded again without running code from the file.
        OSError: The file cannot be written, as on a full disk. An earlier one is then still whole.
    """
    if _HEADER in objects:
        raise ValueError(f"The name {_HEADER!r} is taken by the checkpoint's own header. Choose another.")
    _refuse_pipelines(objects)
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file in it, such as {Path(path, 'last.pt')}.")
    stateful = {name: item for name, item in objects.items() if _has_state(item)}
    contents = objects | {name: _state(item) for name, item in stateful.items()}
    contents[_HEADER] = {
        "version": _VERSION,
        "objects": {name: _signature(item) for name, item in stateful.items()},
        "generators": _generator_states(),
        "corrections": {name: dict(found) for name, found in _corrections(objects).items()},
    }
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as partial:
        try:
            _write(contents, partial)
            torch.load(partial, map_location="cpu", weights_only=True, mmap=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            names = ", ".join(repr(name) for name, value in contents.items() if not _is_plain(value))
            raise TypeError(
                f"Cannot save {names}: a checkpoint holds only tensors, numbers, strings, and lists, tuples "
                "and dicts of them. Convert the value, or give it state_dict and load_state_dict methods."
            ) from error


def load_checkpoint(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Restore named objects in place, on the devices where they now are, and then the random generators.

    A file that is damaged or does not fit is refused, and the objects stay as they were.

    Args:
        path: A file that `save_checkpoint` wrote.
        **objects: The objects to restore, under the names that they were saved with. Any may be left out.

    Returns:
        The plain values that were saved, such as the step.

    Raises:
        ValueError: The file is damaged, is no checkpoint, or does not fit the objects.
    """
    _refuse_pipelines(objects)
    for name, item in objects.items():
        if not _has_state(item):
            raise TypeError(
                f"{name} is a {type(item).__name__}, which cannot be restored in place. "
                f"Leave it out, and read it from the result: load_checkpoint(...)[{name!r}]."
            )
    contents = _read(Path(path))
    header = contents.pop(_HEADER)
    saved = header["objects"]
    faults = [fault for name, item in objects.items() for fault in _faults(name, item, contents, saved)]
    if faults:
        more = [f"and {len(faults) - 8} more"] if len(faults) > 8 else []
        raise ValueError("\n  ".join([f"{path} does not fit, so nothing was loaded:", *faults[:8], *more]))

    with ExitStack() as undo:
        # Models come last: they are too large to keep a copy of, and were checked in full.
        for name, item in sorted(objects.items(), key=lambda entry: isinstance(entry[1], nn.Module)):
            if not isinstance(item, nn.Module):
                # An optimizer replaces its tensors rather than overwriting them, so it needs no copy.
                undo.callback(
                    _load, item, _state(item) if isinstance(item, Optimizer) else copy.deepcopy(_state(item))
                )
            try:
                _load(item, contents[name])
            except Exception as error:
                error.add_note(f"while loading {name!r} from {path}")
                raise
        undo.pop_all()
    _restore_generators(header["generators"])
    for name, found in _corrections(objects).items():
        found.clear()
        found.update(header.get("corrections", {}).get(name, {}))
    return {name: value for name, value in contents.items() if name not in saved}


def _refuse_pipelines(objects: dict[str, Any]) -> None:
    for name, item in objects.items():
        if not _has_state(item) and isinstance(getattr(item, "model", None), nn.Module):
            raise TypeError(
                f"{name} is a {type(item).__name__}, which has no state of its own. Pass its .model."
            )


def _corrections(objects: dict[str, Any]) -> dict[str, dict[str, float]]:
    """What the pipeline of each model has learnt of its batches. That decides the chunks, and so dropout."""
    engines = {name: open_engine_of(item) for name, item in objects.items() if isinstance(item, nn.Module)}
    return {name: engine.facts.workloads.corrections for name, engine in engines.items() if engine}


def _has_state(item: Any) -> bool:
    return isinstance(item, torch.Generator) or callable(getattr(item, "state_dict", None))


def _state(item: Any) -> Any:
    return item.get_state() if isinstance(item, torch.Generator) else item.state_dict()


def _load(item: Any, state: Any) -> None:
    if isinstance(item, torch.Generator):
        item.set_state(state)
    else:
        item.load_state_dict(state)


def _signature(item: Any) -> dict[str, Any]:
    """What a state does not say about its owner, and its `load_state_dict` does not check."""
    if isinstance(item, nn.Module):
        return {"class": "Module"}  # keys and shapes decide
    signature: dict[str, Any] = {"class": type(item).__name__}
    if isinstance(item, Optimizer):
        signature["shapes"] = [[list(p.shape) for p in group["params"]] for group in item.param_groups]
    return signature


def _faults(name: str, item: Any, contents: dict[str, Any], saved: dict[str, Any]) -> Iterator[str]:
    if name not in saved:
        yield f"it has no object named {name!r}, only {sorted(saved)}"
        return
    theirs, ours = saved[name], _signature(item)
    if theirs["class"] != ours["class"]:
        yield f"{name}: {theirs['class']} in the file, {ours['class']} here"
    elif isinstance(item, nn.Module):
        yield from (f"{name}: {fault}" for fault in _module_faults(item, contents[name]))
    elif theirs != ours:
        counts = [[len(group) for group in side["shapes"]] for side in (theirs, ours)]
        if counts[0] != counts[1]:
            yield f"{name}: its groups have {counts[0]} parameters in the file, {counts[1]} here"
        else:
            yield f"{name}: its parameters have other shapes, or another order, than in the file"


def _module_faults(module: nn.Module, state: dict[str, Any]) -> Iterator[str]:
    own = module.state_dict(keep_vars=True)
    yield from (f"{key} is only in the file" for key in state if key not in own)
    first_keys: dict[int, str] = {}
    for key, tensor in own.items():
        if key not in state:
            yield f"{key} is missing from the file"
        elif not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        elif tensor.is_meta:
            yield f"{key} is on the meta device; materialise the model first"
        elif (shape := list(getattr(state[key], "shape", ()))) != list(tensor.shape):
            yield f"{key} has shape {shape} in the file, {list(tensor.shape)} here"
        elif (first := first_keys.setdefault(id(tensor), key)) != key and not _same(state[first], state[key]):
            yield f"{key} and {first} are tied here, but differ in the file"


def _same(one: Tensor, other: Tensor) -> bool:
    return one.is_set_to(other) or torch.equal(one, other)


def _generator_states() -> dict[str, Any]:
    states = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    for device in accelerators():
        module = torch.get_device_module(device)
        if getattr(module, "is_initialized", lambda: True)():  # a run on the CPU should not start a GPU
            states[str(device)] = module.get_rng_state(device)
    return states


def _restore_generators(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["cpu"])
    for device in accelerators():
        if str(device) in states:
            torch.get_device_module(device).set_rng_state(states[str(device)], device)


def _is_plain(value: Any) -> bool:
    # Tensors are left out of this trial: they are plain, and may be huge.
    try:
        torch.save(map_tensors(lambda _: None, value), buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def _write(contents: dict[str, Any], path: Path) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with path.open("xb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
    finally:
        torch.serialization.set_crc32_options(checksums)


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:  # opened once, in case a save replaces it meanwhile
        try:
            with zipfile.ZipFile(file) as archive:  # torch.load does not verify the checksums of tensors.
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum for {damaged}")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # damage shows as almost any error of the zip and pickle readers
            raise ValueError(
                f"{path} is damaged, cut short or no checkpoint, so nothing was loaded. Use an earlier one."
            ) from error
    if not isinstance(contents, dict) or not isinstance(contents.get(_HEADER), dict):
        raise ValueError(f"{path} was not written by save_checkpoint. Read it with torch.load.")
    if (version := contents[_HEADER].get("version")) != _VERSION:
        raise ValueError(f"{path} has format {version}, and this pipehelper reads {_VERSION}. Upgrade it.")
    return contents
