"""Checkpoints that any number of stages can write, and any other number, or a plain model, can read.

The folder is one of `torch.distributed.checkpoint`, with tensors under the model's own names. What is small
and the same on all ranks is in one more file, written by `save_checkpoint`.
"""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipehelper._files import write_errors
from pipehelper.checkpoint import load_checkpoint, save_checkpoint
from pipehelper.integrations.distributed.stages import Stages
from pipehelper.pipeline import Pipeline
from pipehelper.replicas.channel import Channel

_REST = "run.pt"
_SETTINGS = "optimizer"  # the entry of that file for all of an optimizer that is no tensor


def save(
    path: str | os.PathLike[str],
    /,
    model: Stages | Pipeline | nn.Module,
    optimizer: Any = None,
    **objects: Any,
) -> None:
    """Save a training run. A save that fails or is killed leaves the last one whole.

    Args:
        path: The folder to write or replace, on a disk that all ranks share.
        model: `Stages`, and then every rank of one replica calls this, and writes its part. Or a whole
            model or its `Pipeline`, which this process writes alone.
        optimizer: Its state is saved by the names of the parameters.
        **objects: As for `pipehelper.save_checkpoint`: a scheduler, scaler or step. Rank 0's are saved.

    Raises:
        FileExistsError: The path holds something else than a checkpoint.
        OSError: Some rank cannot write, as on a full disk. All ranks raise it.
    """
    module, channel = _unwrap(model)
    target = Path(path).resolve()
    partial, previous = _beside(target, "partial"), _beside(target, "previous")
    state: dict[str, Any] = {"model": _own_tensors(module, channel)}
    if optimizer is not None:
        names = _parameter_names(module, optimizer)
        state["optimizer"] = {
            "state": {names[p]: entries for p, entries in optimizer.state.items() if entries}
        }
        settings = [{k: v for k, v in group.items() if k not in _MEMBERS} for group in optimizer.param_groups]
        objects[_SETTINGS] = {"class": type(optimizer).__name__, "groups": settings}

    def prepare() -> None:
        for folder in (target, partial, previous):
            _check_replaceable(folder)
        shutil.rmtree(partial, ignore_errors=True)
        save_checkpoint(partial / _REST, **objects)

    def check_shared() -> None:
        if not (partial / _REST).exists():
            raise FileNotFoundError(f"{partial} is not visible here. Save to a disk that all ranks share.")

    def commit() -> None:
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)  # `load` looks here, should we be killed before the next line
        partial.rename(target)
        shutil.rmtree(previous, ignore_errors=True)

    is_first = channel is None or channel.rank == 0
    with write_errors(target, earlier="checkpoint" if target.exists() or previous.exists() else None):
        _together(channel, prepare if is_first else None)
        _together(channel, check_shared)
        try:
            _write_tensors(state, partial, channel)
        except OSError:
            if is_first:  # what was written is of no use, and may be what has filled the disk
                shutil.rmtree(partial, ignore_errors=True)
            raise
        _together(channel, commit if is_first else None)


def load(
    path: str | os.PathLike[str],
    /,
    model: Stages | Pipeline | nn.Module,
    optimizer: Any = None,
    **objects: Any,
) -> dict[str, Any]:
    """Restore what `save` wrote, in place, however the model was split then. Each rank reads only its part.

    `torch.distributed.checkpoint` unpickles the folder's index, so load only folders that you trust.

    Args:
        path: The folder.
        model: `Stages`, a `Pipeline` or a plain model.
        optimizer: An optimizer of that model, of the class that was saved.
        **objects: The other objects to restore, under the names that they were saved with.

    Returns:
        The plain values that were saved, such as the step.

    Raises:
        FileNotFoundError: There is no checkpoint yet.
        ValueError: It is incomplete, or does not fit. Nothing has then been changed.
    """
    from torch.distributed import checkpoint as dcp

    module, channel = _unwrap(model)
    folder = _find(Path(path))
    index = _read_index(folder)
    entries = {index.planner_data[key]: (key, entry) for key, entry in index.state_dict_metadata.items()}
    _check_fit(
        folder, module, {where[1]: entry for where, (_, entry) in entries.items() if where[0] == "model"}
    )
    wanted = {entries["model", name][0]: tensor for name, tensor in _own_tensors(module, channel).items()}

    slots: dict[str, tuple[int, str]] = {}
    if optimizer is not None:
        settings = torch.load(folder / _REST, map_location="cpu", weights_only=True).get(_SETTINGS)
        _check_optimizer(folder, optimizer, settings)
        names = _parameter_names(module, optimizer)
        members = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        numbers = {names[p]: number for number, p in enumerate(members) if not p.is_meta}
        for where, (key, entry) in entries.items():
            if where[0] == "optimizer" and where[2] in numbers:
                slots[key] = numbers[where[2]], where[3]
                is_tensor = isinstance(entry, dcp.TensorStorageMetadata)
                wanted[key] = torch.empty(entry.size, dtype=entry.properties.dtype) if is_tensor else None

    values = load_checkpoint(folder / _REST, **objects)
    with _as_one_process():
        dcp.load(wanted, checkpoint_id=folder, no_dist=True)
    if optimizer is not None:
        state: dict[int, dict[str, Any]] = {}
        for key, (number, name) in slots.items():
            state.setdefault(number, {})[name] = wanted[key]
        groups = zip(optimizer.state_dict()["param_groups"], settings["groups"], strict=True)
        optimizer.load_state_dict({"state": state, "param_groups": [own | saved for own, saved in groups]})
    return {name: value for name, value in values.items() if name != _SETTINGS}


_MEMBERS = ("params", "param_names")


def _unwrap(model: Any) -> tuple[nn.Module, Channel | None]:
    if isinstance(model, Stages):
        return model.model, model._channel
    if not isinstance(model, Pipeline | nn.Module):
        raise TypeError(f"model must be Stages, a Pipeline or a module, not {type(model).__name__}.")
    return model.model if isinstance(model, Pipeline) else model, None


def _own_tensors(module: nn.Module, channel: Channel | None) -> dict[str, Any]:
    state = module.state_dict()
    absent = [name for name, value in state.items() if isinstance(value, Tensor) and value.is_meta]
    if absent and channel is None:
        raise ValueError(
            f"{absent[0]} is on the meta device. If the model is split over ranks, pass its Stages; if not, "
            "materialise it first."
        )
    return {name: state[name] for name in state.keys() - absent}


def _parameter_names(module: nn.Module, optimizer: Any) -> dict[Tensor, str]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("The optimizer has a parameter that is not the model's. Register it in the model.")
    return names


def _write_tensors(state: dict[str, Any], folder: Path, channel: Channel | None) -> None:
    """Write this rank's part. If the system refuses a write on any rank, all raise that `OSError`."""
    from torch.distributed import checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, *args: Any, **kwargs: Any) -> Any:
            # An error is pickled on its way to the other ranks, which loses the OSError behind torch's own.
            with write_errors(folder, earlier=None):
                return super().write_data(*args, **kwargs)

    # Copying ahead waits for the current device alone, and would write garbage for the others.
    writer = Writer(folder, per_thread_copy_ahead=0)
    try:
        with _as_one_process():
            dcp.save(
                state, storage_writer=writer, process_group=channel and channel.group, no_dist=not channel
            )
    except dcp.CheckpointException as failure:
        for error, _ in failure.failures.values():
            if isinstance(error, OSError):
                raise error from None
        raise


def _together(channel: Channel | None, action: Callable[[], None] | None) -> None:
    """Wait until every rank has done its `action`. If one raises, all do."""
    failed, code = True, 0
    try:
        if action is not None:
            action()
        failed = False
    except OSError as error:
        code = error.errno or 0
        raise
    finally:
        rank, code = (-1, 0) if channel is None else channel.most([channel.rank if failed else -1, code])
    if code:
        raise OSError(code, os.strerror(code))
    if rank >= 0:
        raise RuntimeError(f"Saving failed on rank {rank}, whose own error says why.")


@contextmanager
def _as_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def _beside(target: Path, role: str) -> Path:
    return target.with_name(f".{target.name}.{role}")


def _check_replaceable(folder: Path) -> None:
    def is_ours(file: Path) -> bool:
        return (
            file.suffix == ".distcp" or file.name == _REST or file.name.startswith((".metadata", f".{_REST}"))
        )

    if folder.exists() and not (folder.is_dir() and all(map(is_ours, folder.iterdir()))):
        raise FileExistsError(
            f"{folder} holds something else than a checkpoint, so it was not replaced. Name a new folder."
        )


def _find(path: Path) -> Path:
    for folder in (path, _beside(path.resolve(), "previous")):
        if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
            return folder
    raise FileNotFoundError(f"There is no checkpoint at {path}.")


def _read_index(folder: Path) -> Any:
    from torch.distributed.checkpoint import FileSystemReader

    try:
        index = FileSystemReader(folder).read_metadata()
        (folder / _REST).stat()
        for place in index.storage_data.values():
            if (folder / place.relative_path).stat().st_size < place.offset + place.length:
                raise EOFError(f"{place.relative_path} is cut short")
    except Exception as error:  # damage shows as almost any error of the pickle reader
        raise ValueError(
            f"{folder} is incomplete or was not written by save, so nothing was loaded: {error}"
        ) from error
    return index


def _check_fit(folder: Path, module: nn.Module, saved: dict[str, Any]) -> None:
    """Every rank checks the whole model, so that all come to one answer."""
    own = module.state_dict()
    faults = [f"{name} is only in the checkpoint" for name in saved if name not in own]
    for name, value in own.items():
        shape = list(getattr(saved.get(name), "size", ()))
        if name not in saved:
            faults.append(f"{name} is missing from the checkpoint")
        elif isinstance(value, Tensor) and shape != list(value.shape):
            faults.append(f"{name} has shape {shape} in the checkpoint, {list(value.shape)} here")
    if faults:
        more = f", and {len(faults) - 1} more" * (len(faults) > 1)
        raise ValueError(f"{folder} does not fit the model, so nothing was loaded: {faults[0]}{more}.")


def _check_optimizer(folder: Path, optimizer: Optimizer, settings: dict[str, Any] | None) -> None:
    own = f"{type(optimizer).__name__} with {len(optimizer.param_groups)} group(s)"
    saved = f"{settings['class']} with {len(settings['groups'])} group(s)" if settings else "no optimizer"
    if own != saved:
        raise ValueError(f"{folder} has {saved}, not {own}, so nothing was loaded.")
