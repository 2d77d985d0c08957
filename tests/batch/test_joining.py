import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pipehelper.batch import cut, join, leaves
from tests.batch.trees import Pair, Record, anything, assert_same


def test_one_output_is_returned_as_it_is():
    output = object()
    assert join([output], [3]) is output


@pytest.mark.parametrize(
    ("shape", "dim", "sizes", "rows", "hint"),
    [
        ((5, 7), 0, [3, 2], [3, 2], 0),
        ((2, 4), 1, [2, 2], [2, 2], 1),
        ((7, 5, 3), 1, [3, 2], [3, 2], 0),
        ((3, 5, 3), 1, [3, 2], [3, 2], 0),
        ((4, 4, 3), 1, [2, 2], [2, 2], 0),
        ((5, 7), 0, [3, 2], [3, 2], 1),
        ((20, 3), 0, [12, 8], [3, 2], 0),
        ((12, 2), 0, [6, 6], [2, 2], 0),
    ],
    ids=[
        "first",
        "hinted",
        "other",
        "first fits one chunk",
        "layers",
        "not hinted",
        "tokens",
        "experts = rows",
    ],
)
def test_the_rows_are_found(shape, dim, sizes, rows, hint):
    whole = torch.randn(shape)
    assert torch.equal(join(whole.split(sizes, dim), rows, dim=hint), whole)


def test_a_tensor_common_to_all_chunks_comes_back_once():
    weight, table = nn.Parameter(torch.randn(2, 2)), torch.randn(9, 3)
    outputs = [(weight, table[:4], torch.tensor([math.nan, 1, 2]), torch.tensor(7)) for _ in range(2)]
    joined = join(outputs, [2, 2])
    assert all(ours is theirs for ours, theirs in zip(joined, outputs[0], strict=True))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda i: torch.randn(3, 5), "no dimension"),
        (lambda i: torch.randn(3, 2, 2), "more than one dimension"),
        (lambda i: torch.ones(4, 3), "equal in all chunks, yet"),
        (lambda i: torch.ones(2, 5 + i), r"shapes \(\[2, 5\], \[2, 6\]\) do not line up"),
        (lambda i: torch.tensor(float(i)), "scalar that differs"),
        (lambda i: i, "0 in one chunk and 1 in another"),
        (lambda i: [torch.ones(2), None][i], "Tensor in one chunk and a NoneType"),
        (lambda i: [None, torch.ones(2)][i], "NoneType in one chunk and a Tensor"),
        (lambda i: (1,) * (i + 3), "length is 3 in one chunk and 4"),
        (lambda i: {i: 1}, "only some chunks have 0, 1"),
        (lambda i: dict.fromkeys(range(i)), "only some chunks have 0"),
    ],
)
def test_what_cannot_be_decided_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=rf"Cannot join output\['a'\].left: .*{message}.*single chunk"):
        join([{"a": Pair(make(i), None)} for i in range(2)], [2, 2])


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: torch.distributions.Normal(torch.zeros(2), 1),
        lambda: torch.zeros(2).numpy(),
        lambda: nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(1)]),
    ],
)
def test_other_objects_are_refused(make):
    with pytest.raises(TypeError, match=r"Cannot join output\[1\]"):
        join([(None, make()) for _ in range(2)], [2, 2])


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x, None), lambda x: {"aux_loss": x}, lambda x: {"Losses": {"ce": x}}]
)
def test_losses_are_averaged(wrap):
    outputs = [wrap(torch.tensor(value)) for value in (1.0, 5.0)]
    assert leaves(join(outputs, [3, 1]))[0] == 2
    assert leaves(join(outputs, [3, 1], weights=[1, 3]))[0] == 4


def test_a_chunk_with_nothing_to_score_adds_nothing():
    logits = torch.randn(3, 4, requires_grad=True)
    labels = torch.tensor([-100, 1, 2])
    losses = [nn.functional.cross_entropy(*chunk) for chunk in cut((logits, labels), 3).chunks]
    ours, theirs = join(losses, [1, 1, 1], weights=[0, 1, 1]), nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))
    assert join([losses[0]] * 2, [1, 1], weights=[0, 0]).isnan()


def test_a_half_precision_loss_is_averaged_in_full_precision():
    loss = join([torch.tensor(3.0, dtype=torch.bfloat16) for _ in range(1000)], [1] * 1000)
    assert loss.dtype == torch.bfloat16 and loss == 3


@pytest.mark.parametrize("weights", [[-1, 2], [math.nan, 1], [math.inf, 1], [1]])
def test_unfit_weights(weights):
    with pytest.raises(ValueError, match="weights"):
        join([torch.ones(()), torch.ones(())], [1, 1], weights=weights)


def test_plain_values_keep_their_types_and_order():
    def output(names):
        rows = torch.ones(len(names))
        return {
            "names": names,
            "record": Record(rows, None),
            "pair": Pair("mode", rows),
            "loss": len(names) / 3,
        }

    expected = output(["a", None, "c"]) | {"loss": 5 / 9}
    assert_same(join([output(["a", None]), output(["c"])], [2, 1]), expected)
    assert join([[None, "b"], [None, "b"]], [2, 2]) == [None, "b", None, "b"]
    assert join([[None, None], [None]], [2, 1]) == [None] * 3
    assert join([[None, None], [None, None]], [2, 2]) == [None] * 2


def test_each_leaf_stays_on_its_device(accelerators):
    outputs = [[torch.ones(2, device=device) for device in accelerators] for _ in range(3)]
    outputs[2][0] = outputs[2][0].to(accelerators[1])
    assert [(tensor.device, len(tensor)) for tensor in join(outputs, [2, 2, 2])] == [
        (d, 6) for d in accelerators
    ]


@settings(max_examples=150)
@given(st.lists(anything(), min_size=2, max_size=2), st.lists(st.integers(1, 3), min_size=2, max_size=2))
def test_arbitrary_outputs_are_joined_or_refused_in_our_words(outputs, rows):
    try:
        assert type(join(outputs, rows)) is type(outputs[0])
    except (TypeError, ValueError) as error:
        assert str(error).startswith("Cannot join output")


SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 8, "num_key_value_heads": 2}
MODELS = {
    "MixtralForCausalLM": DECODER
    | {"sliding_window": 3, "num_local_experts": 2, "output_router_logits": True},
    "T5ForConditionalGeneration": SMALL | {"d_kv": 4, "d_ff": 8, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("rows", [4, 5])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_output_joins_with_its_states_attentions_and_cache(name, rows):
    cls = getattr(pytest.importorskip("transformers"), name)
    model = cls(cls.config_class(**MODELS[name], attn_implementation="eager")).eval()
    ids = torch.randint(1, 20, (rows, 6))
    batch = {"input_ids": ids, "labels": ids, "output_hidden_states": True, "output_attentions": True}
    whole, parts = model(**batch, use_cache=True), cut(batch, 2)
    joined = join([model(**chunk, use_cache=True) for chunk in parts.chunks], parts.rows)

    assert type(joined) is type(whole) and list(joined) == list(whole) and joined.logits is joined["logits"]
    cache = next(key for key, value in whole.items() if hasattr(value, "reorder_cache"))
    for key in whole.keys() - {cache, "aux_loss"}:  # The router's loss is batch-wide.
        torch.testing.assert_close(joined[key], whole[key], atol=1e-3 if key == "loss" else 1e-5, rtol=0)
    step = {"input_ids": ids, "decoder_input_ids": ids[:, :1]} if "T5" in name else {"input_ids": ids[:, :1]}
    ours, theirs = (model(**step, **{cache: output[cache]}).logits for output in (joined, whole))
    torch.testing.assert_close(ours, theirs)


def test_a_static_cache_counts_all_rows():
    layer_class = pytest.importorskip("transformers.cache_utils").StaticLayer
    states, layers = torch.randn(5, 2, 3, 4), [layer_class(max_cache_len=6) for _ in range(3)]
    for layer, part in zip(layers, [states, *states.split(3)], strict=True):
        layer.update(part, part)
    joined = join(layers[1:], [3, 2])
    assert joined.batch_size == 5 and torch.equal(joined.keys, layers[0].keys)
