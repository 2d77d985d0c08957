"""`pipe(...)` returns what the model of transformers returns for the whole batch."""

import copy
import types

import pytest
import torch
import transformers as hf

from pipehelper import Chunks, Pipeline
from pipehelper.batch import map_tensors, named_leaves
from tests import versions
from tests.integrations import tiny
from tests.support import assert_same_gradients

EVERYTHING = {"output_hidden_states": True, "output_attentions": True}


def placed(plain, devices):
    return Pipeline(copy.deepcopy(plain), devices, chunks=3, timeout=60)


def tensors_of(output):
    leaves = named_leaves(output, caches=True)
    return {path: leaf.detach().cpu() for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def assert_same(output, expected):
    assert type(output) is type(expected)
    torch.testing.assert_close(tensors_of(output), tensors_of(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2, tiny.t5])
def test_loss_hidden_states_attentions_and_caches(devices, build):
    plain, batch = build(**({"attn_implementation": "eager"} if build is tiny.t5 else {})), tiny.texts()
    plain.set_attn_implementation("eager")
    pipe = placed(plain, devices)
    expected = plain(**batch, **EVERYTHING, use_cache=True)
    expected.loss.backward()
    assert {"loss", "logits", versions.CACHE, "attentions", "hidden_states"} <= {
        key.removeprefix("decoder_") for key in expected
    }
    assert len(expected.get("attentions") or expected.decoder_attentions) == 4
    for _ in range(2):
        pipe.model.zero_grad()
        output = pipe(**batch, **EVERYTHING, use_cache=True)
        assert_same(output, expected)
        assert output.logits is output["logits"] is output[1]
        output.loss.backward()
        assert_same_gradients(pipe.model, plain, rtol=1e-3, atol=1e-4)


def test_a_tuple_in_place_of_a_model_output(devices):
    plain, batch = tiny.llama(), tiny.texts()
    assert_same(placed(plain, devices)(**batch, return_dict=False), plain(**batch, return_dict=False))


def test_outputs_go_to_the_inputs_device_and_caches_stay_with_their_layers(accelerators):
    pipe = placed(tiny.llama(), accelerators)
    batch = map_tensors(lambda tensor: tensor.to(accelerators[1]), tiny.texts())
    with torch.no_grad():
        output = pipe(**batch, output_hidden_states=True)
    assert {tensor.device for tensor in (output.loss, output.logits, *output.hidden_states)} == {
        accelerators[1]
    }
    homes = [next(layer.parameters()).device for layer in pipe.model.model.layers]
    assert [layer.keys.device for layer in versions.cache_of(output).layers] == homes


def test_a_joined_sliding_cache_carries_on(accelerators):
    plain, ids = (
        tiny.llama(hf.MistralForCausalLM, sliding_window=3),
        torch.randint(3, tiny.VOCABULARY, (5, 7)),
    )
    pipe = placed(plain, accelerators)
    with torch.no_grad():
        logits = pipe.model(ids[:, 6:], **versions.with_cache(versions.cache_of(pipe(ids[:, :6])))).logits
        torch.testing.assert_close(logits, plain(ids).logits[:, 6:], rtol=1e-4, atol=1e-4)


def test_a_cache_as_an_input_needs_one_for_each_chunk(accelerators):
    plain, ids = tiny.llama(), torch.randint(3, tiny.VOCABULARY, (6, 4))
    pipe = placed(plain, accelerators)
    with pytest.raises(TypeError, match=r"DynamicCache.*Chunks"):
        pipe(ids, **versions.with_cache(hf.DynamicCache()))
    with torch.no_grad():
        output = pipe(
            ids, **versions.with_cache(Chunks([hf.DynamicCache(config=plain.config) for _ in range(2)]))
        )
        assert_same(output, plain(ids))


@pytest.mark.parametrize("build", [tiny.llama, tiny.bert], ids=["uses it", "ignores it"])
def test_the_loss_with_a_count_of_items(build):
    plain, batch = build(), tiny.texts()
    if build is tiny.bert:
        batch["labels"] = torch.randint(2, (7,))
    pipe = placed(plain, ["cpu", "cpu"])
    for _ in range(2):
        assert_same(pipe(**batch, num_items_in_batch=50), plain(**batch, num_items_in_batch=50))


def test_a_chunk_with_nothing_to_score_leaves_the_loss_finite():
    plain, batch = tiny.llama(), tiny.texts()
    batch["labels"][:3] = -100
    pipe = placed(plain, ["cpu", "cpu"])
    output, expected = pipe(**batch), plain(**batch)
    assert_same(output, expected)
    output.loss.backward()
    expected.loss.backward()
    assert_same_gradients(pipe.model, plain)


def test_an_object_that_cannot_be_joined_is_named():
    class Boxing(hf.LlamaForCausalLM):
        def forward(self, input_ids):
            output = super().forward(input_ids)
            output["box"] = types.SimpleNamespace(logits=output.logits)
            return output

    pipe = Pipeline(tiny.llama(Boxing), ["cpu", "cpu"], chunks=2)
    with pytest.raises(TypeError, match=r"Cannot join output\['box'\].*SimpleNamespace"):
        pipe(tiny.prompts()["input_ids"])
