"""The host's memory: how much there is, and how streamed weights are packed into it."""

import copy
import io
import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pipehelper.placement import make_plan, place, streamed_parameters
from pipehelper.placement.apply.pinned import pin, slabs
from pipehelper.placement.host import available_memory, mapped_from_files
from tests.placement.models import stack

MIB = 2**20


@given(st.lists(st.tuples(st.integers(1, 2**31), st.integers(1, 40)), max_size=6))
def test_slabs_are_powers_of_two_and_waste_at_most_a_tenth(groups):
    sizes = [size for size, count in groups for _ in range(count)]
    found = list(slabs(sizes))
    assert all(capacity.bit_count() == 1 and sum(contents) <= capacity for capacity, contents in found)
    assert sum(capacity - sum(contents) for capacity, contents in found) <= 0.1001 * sum(sizes)


@pytest.mark.parametrize(("width", "hidden", "keys"), [(4096, 14336, 1024), (5120, 27648, 1024)])
def test_real_layers_are_all_pinned_in_slabs_that_are_small_beside_them(width, hidden, keys):
    sizes = [2 * width * other for other in (width, width, keys, keys, hidden, hidden, hidden, 1, 1)] * 24
    found = list(slabs(sizes))
    assert sorted(size for _, contents in found for size in contents) == sorted(sizes)
    assert max(capacity for capacity, _ in found) < sum(sizes) / 8


def test_pinned_weights_keep_their_values_and_layout_and_share_nothing(virtual):
    safetensors = pytest.importorskip("safetensors.torch")
    model = stack(6, 64)
    model[0].up.weight = nn.Parameter(torch.randn(64, 64).T)
    values, alias = copy.deepcopy(model.state_dict()), model[1].up.weight.data
    pin([*model.parameters(), alias])
    assert all(weight.is_pinned() for weight in model.parameters() if weight.dim() > 1)
    assert model[0].up.weight.stride() == (1, 64) and alias.data_ptr() == model[1].up.weight.data_ptr()
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    torch.save(model[1].up.weight, file := io.BytesIO())
    assert file.tell() < 1.2 * alias.nbytes
    safetensors.save(model[1:].state_dict())


def test_weights_stay_pageable_where_nothing_can_be_pinned(accelerators, monkeypatch):
    def empty(*args, pin_memory=False, real=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return real(*args, **options)

    model = stack(12, 64)
    plan = make_plan(model, accelerators[:1], memory="200KiB", offload=True)
    monkeypatch.setattr(torch, "empty", empty)
    place(model, plan)
    weights = [weight for own in streamed_parameters(model, plan).values() for weight in own]
    assert weights and not any(weight.is_pinned() for weight in weights)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux lists a process's mappings")
def test_frozen_weights_stay_mapped_if_the_host_has_no_room(accelerators, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    device, model = accelerators[0], stack(12, 64)
    assert not mapped_from_files(model.parameters())
    safetensors.save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.load_file(tmp_path / "weights"), assign=True)
    options = {"memory": {device: "200KiB", "cpu": "1KiB"}, "offload": True}
    with pytest.raises(ValueError, match="the host needs"):
        make_plan(model, [device], optimizer="sgd", **options)
    place(model.requires_grad_(False), plan := make_plan(model, [device], **options))
    weights = {weight for own in streamed_parameters(model, plan).values() for weight in own}
    assert mapped_from_files(weights) == weights and "stay memory-mapped" in " ".join(str(plan).split())
    place(model, make_plan(model, [device], memory="200KiB", offload=True))
    assert not mapped_from_files(weights)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 900),
        (
            {
                "proc/self/cgroup": "0::/jobs/mine",
                "sys/fs/cgroup/jobs/mine/memory.max": "max",
                "sys/fs/cgroup/jobs/memory.max": 500 * MIB,
                "sys/fs/cgroup/jobs/memory.current": 300 * MIB,
                "sys/fs/cgroup/jobs/memory.stat": f"anon 1\ninactive_file {100 * MIB}",
            },
            300,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/hidden",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 200 * MIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 50 * MIB,
            },
            150,
        ),
    ],
    ids=["no-group", "version-2", "version-1"],
)
def test_available_memory_respects_control_groups(tmp_path, files, expected):
    assert available_memory(tmp_path) == math.inf
    for name, text in {"proc/meminfo": f"MemAvailable:  {900 * 1024} kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_memory(tmp_path) == expected * MIB
