"""Real models, downloaded by name: `make test-hub`."""

import copy
import json
import re

import pytest
import torch
import transformers as hf

from examples import finetune_lora
from pipehelper import Pipeline
from tests.integrations.notebook import run_each_cell_twice
from tests.support import gradients

pytestmark = [pytest.mark.hub, pytest.mark.timeout(1200)]

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "Water boils at", "One, two, three, four, five, six,"]


def both(cls, name, devices):
    plain = cls.from_pretrained(name, dtype=torch.float32)
    return plain, Pipeline(copy.deepcopy(plain), devices, chunks=3)


def encoded(name, texts, side):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def labels_of(encoding):
    return encoding.input_ids.masked_fill(encoding.attention_mask == 0, -100)


def assert_same_step(plain, pipe, batch):
    loss = plain(**batch).loss
    loss.backward()
    torch.testing.assert_close(pipe.forward_backward(batch).loss.cpu(), loss.detach(), rtol=1e-4, atol=1e-4)
    expected = gradients(plain)
    for name, gradient in gradients(pipe.model).items():
        if expected[name] is None:
            assert gradient is None, name
        else:
            assert (gradient - expected[name]).norm() <= 1e-3 * expected[name].norm() + 1e-5, name


def assert_same_tokens(plain, pipe, inputs):
    for options in ({}, {"num_beams": 2, "cache_implementation": "static"}):
        options = {**inputs, **options, "max_new_tokens": 5, "do_sample": False}
        assert torch.equal(pipe.generate(**options), plain.generate(**options))


def test_distilgpt2_trains_and_generates_by_turns(accelerators):
    """Its head is tied to the embedding, which is on the other device."""
    name = "distilbert/distilgpt2"
    plain, pipe = both(hf.AutoModelForCausalLM, name, accelerators[:2])
    encoding, prompts = encoded(name, TEXTS, "right"), encoded(name, TEXTS, "left")
    batch = {**encoding, "labels": labels_of(encoding)}
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (plain, pipe.model)]
    for rows in (3, 1, 3):
        assert_same_step(plain, pipe, {key: value[:rows] for key, value in batch.items()})
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_tokens(plain, pipe, prompts)
    assert pipe.verify(batch)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", CHAT])
def test_causal_models(accelerators, name):
    plain, pipe = both(hf.AutoModelForCausalLM, name, accelerators)
    assert_same_tokens(plain, pipe, encoded(name, TEXTS, "left"))
    batch = encoded(name, TEXTS, "right")
    assert_same_step(plain, pipe, {**batch, "labels": labels_of(batch)})


def test_t5(accelerators):
    name = "google-t5/t5-small"
    plain, pipe = both(hf.AutoModelForSeq2SeqLM, name, accelerators)
    inputs = encoded(name, [f"translate English to German: {text}" for text in TEXTS], "right")
    assert_same_tokens(plain, pipe, inputs)
    assert_same_step(plain, pipe, {**inputs, "labels": labels_of(encoded(name, TEXTS, "right"))})


def test_vit(accelerators):
    plain, pipe = both(hf.AutoModelForImageClassification, "google/vit-base-patch16-224", accelerators)
    assert_same_step(
        plain, pipe, {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([1, 7])}
    )


def test_whisper(accelerators):
    plain, pipe = both(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", accelerators)
    features, labels = 0.3 * torch.randn(2, 80, 3000), torch.tensor([[440, 3857, 13], [2425, 13, -100]])
    options = {"max_new_tokens": 5, "return_timestamps": True}  # it detects the language first
    assert torch.equal(pipe.generate(features, **options), plain.generate(features, **options))
    assert_same_step(plain, pipe, {"input_features": features, "labels": labels})


def test_the_lora_example_on_chats(tmp_path):
    def chat(number):
        turns = {"user": f"What follows {number}?", "assistant": f"Ahoy, it be {number + 1}."}
        return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}

    file = tmp_path / "chats.jsonl"
    file.write_text("\n".join(json.dumps(chat(number)) for number in range(10)), "utf-8")
    small = "--steps 3 --batch-size 2 --chunks 2 --learning-rate 1e-3 --new-tokens 8 --devices cpu,cpu"
    before, after = finetune_lora.main([str(file), "--output", str(tmp_path / "out"), *small.split()])
    assert after < 0.8 * before


def test_the_notebook(tmp_path):
    printed = run_each_cell_twice(tmp_path, "STEPS = 5")
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed)]
    assert losses[-1] < 0.8 * losses[0]
    assert printed.count("The pipelined step matches") == 2
