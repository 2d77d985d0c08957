"""Unmodified GPT-2, Llama and T5 on padded batches."""

import copy
from functools import partial

import pytest
import torch
import transformers

from pipehelper import Pipeline
from tests.support import assert_same_gradients

TOKENS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}


def gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(n_embd=16, n_layer=4, n_head=2, n_positions=32, **no_dropout, **TOKENS)
    return transformers.GPT2LMHeadModel(config)


def llama(layers=4, width=16):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes, **TOKENS)
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2}
    config = transformers.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes, **TOKENS)
    return transformers.T5ForConditionalGeneration(config)


def padded():
    mask = torch.arange(8) < torch.tensor([8, 3, 5, 1, 8, 2, 7, 4, 6])[:, None]
    ids = torch.randint(2, 50, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [gpt2, llama, t5])
def test_loss_and_gradients_are_the_whole_batchs(devices, build):
    reference, batch = build(), padded()
    models = {schedule: copy.deepcopy(reference) for schedule in ("1f1b", "zb-h1")}
    expected = reference(**batch)
    expected.loss.backward()
    for schedule, model in models.items():
        pipe = Pipeline(model, devices, chunks=4, schedule=schedule)
        for _ in range(2):
            torch.testing.assert_close(pipe.forward_backward(batch).loss.cpu(), expected.loss.detach())
            assert_same_gradients(model, reference)
            model.zero_grad()

    output = pipe(**batch)
    output.loss.backward()
    torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))
    assert_same_gradients(model, reference)


def note_modes(depths, *_):
    depths.append(torch._C._len_torch_function_stack())


@pytest.mark.parametrize("build", [gpt2, llama])
def test_their_layers_run_without_the_device_mode(accelerators, build):
    """It would cost the host a quarter more. Only the chunk that probes has it on."""
    model, depths, ids = build(), [None], torch.randint(2, 50, (4, 5))
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(partial(note_modes, depths))
    Pipeline(model, accelerators[:2], chunks=4).forward_backward({"input_ids": ids, "labels": ids})
    assert depths[1:] == [1] * 4 + [0] * 12
