"""Training features on stock transformers and peft models."""

import copy

import pytest
import torch

from tests import versions
from tests.support import assert_same_gradients, assert_trains_like_unsplit, tokens
from tests.training.test_precision import Casts
from tests.training.tools import assert_close, effects_of_steps, pipeline

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def gpt2(dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**SIZES, **rates, bos_token_id=0, eos_token_id=0)
    )


def llama(dropout=0.0):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=16, attention_dropout=dropout)
    return transformers.LlamaForCausalLM(config)


def bart():
    """Its causal head does not shift the labels."""
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "dropout": 0.0}
    return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=11, d_model=8, **sizes))


def text(rows=6):
    batch = tokens(rows)
    return {"input_ids": batch["ids"], "labels": batch["labels"]}


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("build", [gpt2, llama, bart])
def test_ragged_labels_are_counted_as_the_head_scores_them(devices, build):
    assert_trains_like_unsplit(build(), devices[:2], text(), own_loss, chunks=3, schedule="zb-h1")


def test_shift_labels_are_honoured(devices):
    batch = {**text(), "shift_labels": text()["labels"]}
    assert_trains_like_unsplit(llama(), devices[:2], batch, own_loss, chunks=3)


def test_the_joined_loss_is_a_weighted_mean_or_a_sum_over_the_given_count(devices):
    model, batch = llama(), text()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], chunks=3)
    for more in ({}, {"num_items_in_batch": 50}):
        losses = [call(**batch, **more, use_cache=False).loss for call in (pipe, reference)]
        assert_close(*losses)
        torch.autograd.backward(losses)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("build", [gpt2, llama])
def test_recomputing_changes_nothing_with_dropout_and_a_cache(devices, build):
    model, batches = build(0.2), [text()] * 2
    assert model.config.use_cache
    runs = []
    for how in ("kept", "ours", "reentrant", "not reentrant"):
        twin = copy.deepcopy(model)
        if "reentrant" in how:
            versions.enable_checkpointing(twin, {"use_reentrant": how == "reentrant"})
        pipe = pipeline(twin, devices[:2], chunks=2, schedule="1f1b", recompute=how == "ours")
        runs.append(effects_of_steps(pipe, batches, None))
        assert_close(runs[-1], runs[0])


def test_recomputing_adds_to_a_cache_once(devices):
    def continued(model, batch):
        cache = model(batch["input_ids"]).past_key_values
        loss = model(**batch, **versions.with_cache(cache)).loss
        caches.append(cache)
        return loss

    caches = []
    assert_trains_like_unsplit(llama(), devices[:2], text(), continued, chunks=2, recompute=True)
    assert {cache.get_seq_length(layer) for cache in caches for layer in range(2)} == {12}


def test_checkpointing_that_is_switched_on_between_steps(devices):
    pipe, batches = pipeline(gpt2(0.2), devices[:2], chunks=2), [text()] * 2
    expected = effects_of_steps(pipe, batches, None)
    versions.enable_checkpointing(pipe.model)
    assert_close(effects_of_steps(pipe, batches, None), expected)


def test_conv1d_and_the_tied_head_are_cast_once_a_step(devices):
    model = gpt2()
    pipe = pipeline(model, devices[:1] * 2, chunks=3, schedule="gpipe")
    for _ in range(2):
        with torch.autocast(devices[0].type, torch.bfloat16), Casts() as casts:
            pipe.forward_backward(text())
        counts = casts.of_matrices(model)
        assert counts == {name: int("wpe" not in name) for name in counts}


def test_lora_learns_with_recomputation_and_a_reference_pass(devices):
    def against_the_base(model, batch):
        with torch.no_grad(), model.disable_adapter():
            base = model(batch["input_ids"]).logits
        return (model(batch["input_ids"]).logits - base).square().mean() * 1e3

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, options = (
        peft.get_peft_model(llama(), config),
        {"chunks": 2, "recompute": True, "schedule": "zb-h1"},
    )
    assert_trains_like_unsplit(copy.deepcopy(model), devices[:2], text(), own_loss, **options)
    with pytest.warns(UserWarning, match="_disable_adapters|_adapters_disabled"):
        batch = {"input_ids": text()["input_ids"]}
        assert_trains_like_unsplit(model, devices[:2], batch, against_the_base, **options)
