"""Each tensor belongs to one device, whose memory is counted."""

import pytest
import torch
import torch.nn.functional as F
from torch import accelerator

pytestmark = pytest.mark.usefixtures("virtual")

BINARY_OPS = {
    "add": torch.add,
    "add_": torch.Tensor.add_,
    "mm": torch.mm,
    "linear": F.linear,
    "cat": lambda a, b: torch.cat([a, b]),
    "embedding": lambda a, b: F.embedding(b.long(), a),
    "out": lambda a, b: torch.neg(a, out=b),
    "layer_norm": lambda a, b: F.layer_norm(a, (2, 2), b),
    "foreach": lambda a, b: torch._foreach_add_([a], [b]),
}


@pytest.mark.parametrize("other", ["vdev:1", "cpu"])
@pytest.mark.parametrize("op", BINARY_OPS)
def test_mixing_devices_raises(op, other):
    with pytest.raises(RuntimeError, match="same device"):
        BINARY_OPS[op](torch.ones(2, 2, device="vdev:0"), torch.ones(2, 2, device=other))


def test_the_cpu_may_supply_scalars_and_indices():
    x, scalar = torch.ones(3, device="vdev:1"), torch.tensor(2.0)
    assert (x * scalar).device == (scalar * x).device == x[torch.tensor([0, 1])].device == x.device
    for refused in (lambda: x + scalar.to("vdev:0"), lambda: scalar.add_(x.sum())):
        with pytest.raises(RuntimeError, match="same device"):
            refused()


def test_a_generator_must_be_of_the_tensors_kind():
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(4, device="vdev:3", generator=torch.Generator())


def test_they_are_the_accelerators_of_the_process(vdevs):
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("vdev", 8)
    with accelerator.device_index(3):
        assert torch.ones(1, device="vdev").device == vdevs[3]
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="vdev:8")


def test_fresh_memory_reads_as_nan():
    assert torch.empty(4, device="vdev:0").isnan().all()


def test_pinning():
    assert torch.ones(4).pin_memory()[2:].is_pinned()
    assert not torch.ones(4).is_pinned()


def test_memory_is_counted_until_the_last_view_goes(vdevs):
    before = [accelerator.memory_allocated(device) for device in vdevs]
    accelerator.reset_peak_memory_stats(2)
    view = (torch.ones(1000, device="vdev:2") * 2)[:1]
    grown = [accelerator.memory_allocated(index) - before[index] for index in range(4)]
    assert grown == [0, 0, 4096, 0]
    assert accelerator.max_memory_allocated(2) - before[2] == 8192
    del view
    assert accelerator.memory_allocated(2) == before[2]
