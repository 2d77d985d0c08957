"""Tensors of real sizes, without their values."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

GIB = 1 << 30


@pytest.fixture
def shapes(virtual):
    with virtual.shapes_only():
        yield virtual


def large(*shape, **options):
    return torch.ones(shape, dtype=torch.bfloat16, device="vdev:0", **options)


def test_a_large_product_is_logged_and_counted_but_gives_zeros(shapes):
    before = torch.accelerator.memory_allocated(0)
    left, right = large(1 << 14, 8), large(8, 1 << 14)
    with shapes.trace() as log:
        product = left @ right
    assert [entry.flops for entry in log] == [2 * 8 << 28]
    assert torch.accelerator.memory_allocated(0) - before == product.nbytes + 2 * left.nbytes
    assert product[-1, -4:].tolist() == [0] * 4


def test_the_capacity_holds(shapes):
    shapes.set_capacity(0, torch.accelerator.memory_allocated(0) + GIB)
    x = large(GIB // 2)
    with pytest.raises(torch.OutOfMemoryError):
        x + 1


def test_small_tensors_and_integers_keep_their_values(shapes):
    positions = torch.arange(1 << 17, device="vdev:0")
    assert (positions.to("vdev:1") >= 2).sum().item() == (1 << 17) - 2
    assert (large(3) * 2).tolist() == [2] * 3
    assert large(1 << 17).isfinite().all()


def test_results_have_the_types_and_layouts_of_real_ones(virtual):
    def results():
        x, out = large(512, 256).t(), large(0)
        return [x * 0.5, x.float().sum(1), *x.max(0), torch.cat([x, x]), torch.neg(x, out=out), x.mul_(2)]

    with virtual.shapes_only():
        pretended = [(one.shape, one.stride(), one.dtype) for one in results()]
    real = results()
    assert pretended[:-2] == [(one.shape, one.stride(), one.dtype) for one in real[:-2]]
    assert [(shape, dtype) for shape, _, dtype in pretended] == [(one.shape, one.dtype) for one in real]
    assert real[0][0, 0] == 0.5


@pytest.mark.parametrize("draw", [F.dropout, torch.Tensor.normal_])
def test_a_skipped_draw_is_one_kernel_and_moves_the_generator(shapes, draw):
    x, before = large(1 << 17), torch.vdev.get_rng_state(0)
    with shapes.trace() as log:
        draw(x)
    assert len(log) == 1
    assert not torch.equal(torch.vdev.get_rng_state(0), before)


def test_wrong_shapes_and_devices_still_raise(shapes):
    with pytest.raises(RuntimeError):
        large(512, 256) @ large(512, 256)
    with pytest.raises(RuntimeError, match="same device"):
        large(512, 256) + large(512, 256).to("vdev:1")


def test_the_host_skips_large_work_too(shapes):
    with shapes.trace() as log:
        weight = torch.ones(1 << 20)
        staged = weight.pin_memory()
        weight += staged.to("vdev:0", non_blocking=True).cpu()
    assert not weight.any()
    assert [(entry.what, entry.nbytes >> 22) for entry in log if entry.kind == "host_op"] == [
        ("aten::fill_", 1),
        ("aten::copy_", 2),
        ("aten::add_", 2),
    ]


@pytest.mark.parametrize(
    ("keys", "options", "pairs"),
    [
        (64, lambda: {"is_causal": True}, 64 * 65 // 2),
        (192, lambda: {"attn_mask": causal_lower_right(64, 192)}, 64 * 128 + 64 * 65 // 2),
        (192, lambda: {"attn_mask": torch.ones(64, 192, dtype=torch.bool, device="vdev:0")}, 64 * 192),
    ],
)
def test_attention_is_one_kernel_each_way(shapes, keys, options, pairs):
    query = large(2, 8, 64, 16, requires_grad=True)
    key, value = (large(2, 2, keys, 16, requires_grad=True) for _ in range(2))
    with shapes.trace() as log:
        F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options()).sum().backward()
    forward = 4 * 2 * 8 * 16 * pairs
    assert [entry.flops for entry in log if entry.flops] == [forward, 2.5 * forward]
    assert key.grad.shape == key.shape


@pytest.mark.parametrize("mode", ["virtual", "shapes"])
def test_a_storage_can_be_emptied_and_refilled(request, virtual, mode):
    request.getfixturevalue(mode)
    weight = large(1 << 17)
    storage, full = weight.untyped_storage(), torch.accelerator.memory_allocated(0)
    storage.resize_(0)
    assert torch.accelerator.memory_allocated(0) == full - weight.nbytes
    with pytest.raises(RuntimeError, match="resized to 0"):
        weight.sum()
    virtual.set_capacity(0, full - 1)
    with pytest.raises(torch.OutOfMemoryError):
        storage.resize_(weight.nbytes)
    virtual.set_capacity(0, 0)
    storage.resize_(weight.nbytes)
    weight.copy_(torch.full((1 << 17,), 2.0))
    assert torch.accelerator.memory_allocated(0) == full
    assert weight[-1].item() == (2 if mode == "virtual" else 0)
