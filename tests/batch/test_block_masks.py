"""FlexAttention's masks are cut and moved together with the tensors that their `mask_mod` has captured."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

from pipehelper import Pipeline
from pipehelper.batch import cut, map_tensors, tensors
from tests.check.tools import assert_calls_match
from tests.training.tools import assert_close

ROWS, LENGTH = 8, 6


def is_inside(lengths, row, head, query, key):
    return key < lengths[row]


def block_mask(rows):
    """Its tensors are in a closure, a default and a partial."""
    starts, lengths = torch.randint(2, (ROWS,)), torch.randint(3, LENGTH + 1, (ROWS,))
    window = torch.tensor(4)

    def is_near(row, head, query, key, window=window):
        return (key >= starts[row]) & (key - query < window)

    return create_block_mask(
        and_masks(is_near, partial(is_inside, lengths)), rows, None, LENGTH, LENGTH, "cpu"
    )


def dense(mask, rows):
    places = partial(torch.arange, device=mask.kv_indices.device)
    return mask.mask_mod(places(rows)[:, None, None], None, places(LENGTH)[:, None], places(LENGTH))


class Layer(nn.Linear):
    """FlexAttention itself has no kernel for the virtual devices, and no backward pass on the CPU."""

    def forward(self, x, mask):
        assert {each.device for each in tensors(mask)} == {x.device}
        return super().forward(dense(mask, len(x)).float() @ x).tanh()


class Flexible(nn.Linear):
    def forward(self, x, mask):
        heads = super().forward(x)[:, None]
        return flex_attention(heads, heads, heads, block_mask=mask)[:, 0]


class Model(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer(8, 8) for _ in range(4))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize(("rows", "options"), [(None, {"check": False}), (ROWS, {"recompute": True})])
def test_each_chunk_sees_its_own_rows(devices, rows, options):
    call = {"x": torch.randn(ROWS, LENGTH, 8), "mask": block_mask(rows)}
    assert_calls_match(Model(), devices, [call], **options)


def test_blocks_are_cut_by_rows_or_shared():
    own, shared = block_mask(ROWS), block_mask(None)
    _, part, same = cut((torch.ones(ROWS), own, shared), 3).chunks[1]
    assert part.shape == (3, 1, LENGTH, LENGTH)
    assert torch.equal(dense(part, 3), dense(own, ROWS)[3:6])
    assert same.kv_indices is shared.kv_indices
    assert map_tensors(lambda tensor: tensor, own) is own


def test_a_mask_mod_may_refer_to_its_own_mask():
    mask, lengths = block_mask(None), torch.arange(ROWS)
    mask.mask_mod = lambda row, head, query, key: key < lengths[row].clamp(max=mask.shape[-1])
    assert torch.equal(dense(map_tensors(torch.clone, mask), ROWS), dense(mask, ROWS))


def test_a_mask_crosses_to_each_device_once_a_chunk(accelerators):
    model, seen = Model(), []
    for layer in model.layers:
        layer.forward = partial(lambda f, x, mask: (seen.append(tensors(mask)), f(x, mask))[1], layer.forward)
    Pipeline(model, accelerators[:2], chunks=1, balance=[2, 2])(
        torch.randn(ROWS, LENGTH, 8), block_mask(ROWS)
    )
    assert list(map(id, seen[2])) == list(map(id, seen[3]))
    assert {each.device for each in seen[3]} == {accelerators[1]}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_takes_the_chunks_masks():
    model, x, mask = Model(Flexible), torch.randn(ROWS, LENGTH, 8), block_mask(ROWS)
    expected = copy.deepcopy(model)(x, mask)
    assert_close(Pipeline(model, ["cpu", "cpu"], chunks=2)(x, mask), expected)


def test_the_core_imports_neither_flex_attention_nor_transformers(run_python):
    run_python(
        "import sys; from pipehelper import Pipeline; "
        "assert not {'torch.nn.attention.flex_attention', 'transformers'} & set(sys.modules)"
    )
