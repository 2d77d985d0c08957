import pytest
import torch
from torch import accelerator


def test_a_broken_link_delivers_zeros_one_way(virtual):
    first, second = torch.ones(2, device="vdev:0"), torch.ones(2, device="vdev:1")
    with virtual.break_link(0, second.device):
        assert first.to("vdev:1").tolist() == [0, 0]
        assert second.to("vdev:0").tolist() == first.to("vdev:2").tolist() == [1, 1]
        assert first.cpu().to("vdev:1").tolist() == [1, 1]
    assert first.to("vdev:1").tolist() == [1, 1]


@pytest.mark.parametrize(("source", "target"), [("vdev:0", "vdev:1"), ("cpu", "vdev:1"), ("vdev:0", "cpu")])
def test_only_the_chosen_copy_fails(virtual, source, target):
    x = torch.ones(2, device=source)
    with virtual.fail_copy(source, target, after=1) as fault:
        x.to(target).to(source)
        with pytest.raises(RuntimeError, match=f"copy from {source} to {target} failed"):
            x.to(target)
        assert x.to(target).tolist() == [1, 1]
    assert fault.fired


def test_only_the_chosen_allocation_fails(virtual):
    before = accelerator.memory_allocated(1)
    with virtual.fail_allocation(1, after=1) as fault:
        torch.ones(2, device="vdev:0").to("vdev:1")
        with pytest.raises(torch.OutOfMemoryError, match="vdev:1"):
            torch.empty(2, device="vdev:1")
        torch.empty(2, device="vdev:1")
    assert fault.fired
    assert accelerator.memory_allocated(1) == before


def test_a_fault_ends_with_its_block(virtual):
    with virtual.fail_copy(0, 1) as copy, virtual.fail_allocation(1) as allocation:
        x = torch.ones(2, device="vdev:0")
    assert not copy.fired
    assert not allocation.fired
    assert x.to("vdev:1").tolist() == [1, 1]


def test_capacity(virtual):
    capacity = accelerator.memory_allocated(2) + 1024
    virtual.set_capacity(2, capacity)
    assert accelerator.get_memory_info(2) == (1024, capacity)
    torch.ones(256, device="vdev:2")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(257, device="vdev:2")


def test_an_unknown_device_is_refused(virtual):
    with pytest.raises(ValueError, match="vdev:8"):
        virtual.fail_copy(0, 8)
