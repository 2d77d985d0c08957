import math
import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipehelper.placement import make_plan, place, resolve_devices
from pipehelper.placement.sizes import format_size, parse_size
from tests.placement.models import stack


def test_devices_may_be_spelt_in_every_way_and_repeat(accelerators):
    first, second = accelerators[:2]
    given = [second.index, str(second), first, first.type, "cpu", "cpu:0"]
    assert resolve_devices(given) == (second, second, first, first, *[torch.device("cpu")] * 2)


def test_the_default_is_every_accelerator_or_two_cpu_workers(virtual, monkeypatch):
    assert [device.index for device in resolve_devices()] == list(range(torch.accelerator.device_count()))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert resolve_devices() == (torch.device("cpu"),) * 2
    with pytest.raises(ValueError, match=r"Device 0 is not available.*no accelerator"):
        resolve_devices([0])


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([], "empty"),
        ("cpu", "must be a list"),
        (2, "must be a list"),
        (["gpu"], "'gpu' is not a device"),
        ([None], "not a device"),
        ([True], "not a device"),
        ([99], "Device 99 is not available: this machine has"),
        ([-1], "not available"),
        (["meta"], "not available"),
        (["cuda:99"], "cuda:99 is not available"),
    ],
)
def test_bad_devices(devices, message):
    with pytest.raises(ValueError, match=message):
        resolve_devices(devices)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 << 30),
        (" 80 gb ", 80 * 10**9),
        ("1.5KiB", 1536),
        ("512Mi", 512 << 20),
        ("7", 7),
        (2e3, 2000),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@given(st.text(string.printable + "²٣") | st.text("0123456789. KGiB") | st.floats() | st.integers())
def test_any_size_is_read_or_refused(text):
    try:
        size = parse_size(text)
    except ValueError as error:
        assert "24GiB" in str(error)
    else:
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.06)


def test_the_default_limit_is_what_is_free_plus_what_the_model_holds(accelerators, virtual):
    first, second = accelerators[:2]
    for device in (first, second):
        virtual.set_capacity(device.index, torch.accelerator.memory_allocated(device) + 2**22)
    model = stack(4, width=128)
    taken = torch.empty(2**20, dtype=torch.uint8, device=second)
    plan = make_plan(model, [first, first, second, "cpu"])
    assert plan.limits == (2**21, 2**21, 2**22 - taken.nbytes, math.inf)
    place(model, plan)
    assert make_plan(model, plan.devices).limits == plan.limits


def test_limits_by_device_as_in_max_memory(accelerators):
    plan = make_plan(stack(), [accelerators[0], "cpu"], memory={accelerators[0].index: "1MiB", "cpu": "2MiB"})
    assert plan.limits == (2**20, 2**21)
