"""Becomes ``torch.vdev``: the part of ``torch.cuda``'s surface that generic code uses."""

import contextlib

import torch
from torch import Event, Stream  # noqa: F401
from torch.accelerator import current_device_index as current_device
from torch.accelerator import (  # noqa: F401
    current_stream,
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
    set_stream,
    synchronize,
)
from torch.accelerator import get_memory_info as mem_get_info  # noqa: F401
from torch.accelerator import set_device_index as set_device  # noqa: F401

_initialized = True  # without it torch.utils.checkpoint silently skips the device's RNG state
default_generators = ()


def index_of(device):
    if isinstance(device, int):
        return device
    if device is None:
        return current_device()
    device = torch.device(device)
    if device.type != "vdev":
        raise ValueError(f"Expected a vdev device, but got: {device}")
    return current_device() if device.index is None else device.index


def is_available():
    return True


def is_initialized():
    return True


def is_bf16_supported():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return len(default_generators)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_rng_state(device=None):
    return default_generators[index_of(device)].get_state()


def set_rng_state(new_state, device=None):
    default_generators[index_of(device)].set_state(new_state)


def manual_seed(seed):
    default_generators[current_device()].manual_seed(int(seed))


def initial_seed():
    return default_generators[current_device()].initial_seed()


def stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(int(seed))


def default_stream(device=None):
    now = current_stream(index_of(device))
    return Stream(stream_id=0, device_index=now.device_index, device_type=now.device_type)


class device(torch.accelerator.device_index):
    def __init__(self, device):
        super().__init__(None if device is None else index_of(device))
