"""ParlAI's interface: the model's own `forward` drives the pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from pipehelper._numbers import whole_number
from pipehelper.batch import fixed, map_tensors
from pipehelper.batch.rows import Source
from pipehelper.helper.spread import spread_lists
from pipehelper.placement.devices import accelerators, resolve_devices

Chunk = TypeVar("Chunk")
Model = TypeVar("Model", bound=nn.Module)


class PipelineWorkItem(NamedTuple):
    """One chunk's visit to one stage.

    Attributes:
        chunk_idx: The chunk to work on.
        layer_nos: The layers to run on it, which share a device.
        next_device: Where to move the result: to the next stage, or from the last back to the first.
    """

    chunk_idx: int
    layer_nos: list[int]
    next_device: str


class PipelineHelper:
    """Spread a model's layers over devices, and order the work of a `forward` that loops over chunks.

    Example:
        >>> def forward(self, x):
        ...     chunks = PipelineHelper.split(x)
        ...     work_items = PipelineHelper.schedule_work_items(self.layers, chunks)
        ...     for chunk_idx, layer_nos, next_device in work_items:
        ...         chunk = chunks[chunk_idx]
        ...         for layer_no in layer_nos:
        ...             chunk = self.layers[layer_no](chunk)
        ...         chunks[chunk_idx] = PipelineHelper.chunk_to(chunk, next_device)
        ...     return PipelineHelper.join(chunks)

    Args:
        devices: The devices to use. By default every accelerator, else the CPU.

    Attributes:
        devices: Their names, such as `'cuda:0'`.
        num_devices: How many they are.
    """

    def __init__(self, devices: Iterable[str | int | torch.device] | None = None) -> None:
        if devices is None and not accelerators():
            devices = ["cpu"]
        self.devices = [str(device) for device in resolve_devices(devices)]
        self.num_devices = len(self.devices)
        self._loads: dict[str, int] = {}

    @staticmethod
    def check_compatibility(opt: Mapping[str, Any]) -> None:
        """Raise `RuntimeError` if `opt['multiprocessing']` is true, unless `PARLAI_FORCE_MP` is set."""
        if opt.get("multiprocessing") and not os.environ.get("PARLAI_FORCE_MP"):
            raise RuntimeError(
                "Model parallelism and multiprocessing would each claim every GPU. Turn one of them off, "
                "or give each process its own devices and set PARLAI_FORCE_MP=1."
            )

    def make_parallel(self, model: Model) -> Model:
        """Spread each `nn.ModuleList` of `model` over the devices, in place, and return the model.

        Each list is cut so that the fullest device holds as few bytes as possible, counting what earlier
        lists and calls put there. Lists get `is_model_parallel = True`, and their layers `_mp_gpu`, the
        name of their device. A list with a true `model_parallel_exempt` is not spread. Its layers, like
        the rest, go to the first device, unless they are on one of the accelerators in use already.

        A model that is itself an `nn.Sequential`, and holds no such list, is spread and stays callable.

        If a move fails, the model is left as it was.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"make_parallel takes an nn.Module, not a {type(model).__name__}.")
        self._loads = spread_lists(model, self.devices, self._loads)
        return model

    @staticmethod
    def guess_split_size(item: Any, num_gpus: int | None = None, dim: int = 0) -> int:
        """The rows per chunk that give each device about two chunks, or all rows if there is one device.

        Args:
            item: A tensor, or a tuple or dict that holds tensors. A list is refused.
            num_gpus: The number of devices. By default that of the accelerators.
            dim: The dimension that holds the rows.
        """
        if isinstance(item, list):
            raise TypeError(
                "guess_split_size takes a tensor, a tuple or a dict, not a list. Pass tuple(item)."
            )
        return _split_size(fixed.rows_source(item, dim), num_gpus)

    @staticmethod
    def split(item: Chunk, split_size: int | None = None, dim: int = 0) -> list[Chunk]:
        """Cut `item` into chunks of the same structure, whose tensors are views.

        `None`, scalars and tensors with one row go to every chunk. Each chunk has containers of its own.

        Args:
            item: Any nesting of tensors and plain values.
            split_size: The rows of each chunk; the last may be short. By default `guess_split_size`.
            dim: The dimension that holds the rows.

        Raises:
            ValueError: The tensors' rows disagree, or a dict directly holds an empty dict or tuple.
        """
        main = fixed.rows_source(item, dim)
        if split_size is None:
            split_size = _split_size(main, None)
        least = 0 if main and not main.rows else 1  # as torch.split has it
        return fixed.split(item, main, whole_number("split_size", split_size, least=least), dim)

    @staticmethod
    def join(items: Sequence[Chunk], dim: int = 0) -> Chunk:
        """Concatenate chunks leaf by leaf along `dim`. What `split` shared comes back once.

        Raises:
            IndexError: There are no chunks.
            ValueError: They differ in structure or in a plain value.
        """
        if not isinstance(items, Sequence):
            raise TypeError(f"join takes a list of chunks, not a {type(items).__name__}.")
        if not items:
            raise IndexError("join needs at least one chunk.")
        return fixed.concatenate(items, whole_number("dim", dim))

    @staticmethod
    def chunk_to(chunk: Chunk, device: str | int | torch.device) -> Chunk:
        """Return `chunk` with every tensor on `device`. The original is not changed."""
        return map_tensors(lambda tensor: tensor.to(device), chunk, caches=True)

    @staticmethod
    def schedule_work_items(layers: Iterable[nn.Module], chunks: Sized) -> Iterator[PipelineWorkItem]:
        """Yield each chunk's visit to each stage, in an order that keeps all devices busy.

        A stage is a run of layers on one device. Chunk `c` reaches stage `s` at tick `c + s`.
        Accelerators work behind the host's back, so the items of one tick run at the same time.

        Args:
            layers: A list that `make_parallel` has spread.
            chunks: What `split` returned. Its items may be replaced while iterating.
        """
        tags: list[Any] = []
        for number, layer in enumerate(layers):
            if not hasattr(layer, "_mp_gpu"):
                raise RuntimeError(
                    f"Layer {number} has no device. Call PipelineHelper().make_parallel(model) first, "
                    "with the layers in an nn.ModuleList that is not model_parallel_exempt."
                )
            tags.append(layer._mp_gpu)
        stages = [(device, list(run)) for device, run in groupby(range(len(tags)), tags.__getitem__)]
        count = len(chunks)
        for tick in range(count + len(stages) - 1):
            for chunk in range(max(0, tick - len(stages) + 1), min(count, tick + 1)):
                stage = tick - chunk
                yield PipelineWorkItem(chunk, list(stages[stage][1]), stages[(stage + 1) % len(stages)][0])


def _split_size(main: Source | None, devices: int | None) -> int:
    devices = len(accelerators()) if devices is None else whole_number("num_gpus", devices, least=0)
    rows = main.rows if main else 1
    return rows if devices <= 1 else max(1, rows // (2 * devices))
