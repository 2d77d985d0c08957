"""A placed model of transformers saves, copies and pickles, and what it saves needs no pipehelper."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf

from pipehelper import Pipeline
from tests.integrations import tiny
from tests.support import assert_same_gradients

LOAD = """
import sys
sys.modules["pipehelper"] = None  # importing it now raises

import peft, torch, transformers

load = transformers.AutoModelForCausalLM.from_pretrained
models = {name: load(name) for name in ("base", "merged")}
models["adapter"] = peft.PeftModel.from_pretrained(load("base"), "adapter")
torch.save({name: model(torch.load("ids.pt")).logits for name, model in models.items()}, "logits.pt")
torch.load("trained/training_args.bin", weights_only=False)
load("trained")
"""


def with_lora(model):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", target_modules="all-linear")
    return peft.get_peft_model(model, config)


def trained(model, devices):
    pipe = Pipeline(model, devices, chunks=2, timeout=60)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        pipe.forward_backward(tiny.texts())
        optimizer.step()
        optimizer.zero_grad()
    return pipe


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=ids).logits


@pytest.fixture
def ids():
    return torch.randint(3, tiny.VOCABULARY, (4, 5))


def test_what_is_saved_loads_without_pipehelper(accelerators, ids, tmp_path, run_python):
    from pipehelper.integrations.transformers import PipelineTrainer

    pipe = trained(tiny.llama(tie_word_embeddings=True), accelerators)
    pipe.model.save_pretrained(tmp_path / "base", max_shard_size="10KB")
    PipelineTrainer(pipe, hf.TrainingArguments(tmp_path / "trained", use_cpu=True)).save_model()
    expected = {"base": logits(pipe, ids)}

    pipe = trained(with_lora(pipe.model), accelerators)
    pipe.model.save_pretrained(tmp_path / "adapter")
    expected["adapter"] = expected["merged"] = logits(pipe, ids)
    pipe.model.merge_and_unload().save_pretrained(tmp_path / "merged")

    torch.save(ids, tmp_path / "ids.pt")
    run_python(LOAD, cwd=tmp_path, env={"USE_HUB_KERNELS": "0"})
    assert not torch.allclose(expected["base"], expected["adapter"], atol=0.01)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, rtol=1e-4, atol=1e-4)


def test_a_merged_model_works_directly_and_in_a_new_pipeline(accelerators, ids):
    pipe = trained(with_lora(tiny.llama()), accelerators)
    expected = logits(pipe, ids)
    merged = pipe.model.merge_and_unload()
    torch.testing.assert_close(logits(merged, ids), expected, rtol=1e-4, atol=1e-4)
    pipe = Pipeline(merged, accelerators[:2], chunks=2, timeout=60)
    torch.testing.assert_close(logits(pipe, ids), expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_loads_onto_a_placed_model(accelerators, ids, tmp_path):
    base = tiny.llama()
    source = with_lora(copy.deepcopy(base))
    source.save_pretrained(tmp_path)
    pipe = Pipeline(base, accelerators, chunks=2, timeout=60)
    model = peft.PeftModel.from_pretrained(base, tmp_path, torch_device="cpu")
    for placed in (pipe, model):
        torch.testing.assert_close(logits(placed, ids), logits(source, ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["plain", "LoRA"])
def test_a_copy_has_its_own_weights_and_can_have_its_own_pipeline(accelerators, ids, adapt, duplicate):
    devices = accelerators if adapt is with_lora else ["cpu"] * 2
    pipe, batch = trained(adapt(tiny.llama(tie_word_embeddings=True)), devices), tiny.texts()
    twin, expected = duplicate(pipe.model), logits(pipe, ids)
    assert twin.get_input_embeddings().weight is twin.get_output_embeddings().weight

    Pipeline(twin, devices[:2], chunks=2, timeout=60).forward_backward(batch)
    assert all(parameter.grad is None for parameter in pipe.model.parameters())
    pipe.forward_backward(batch)
    assert_same_gradients(twin, pipe.model)

    twin = duplicate(pipe.model)
    for parameter in pipe.model.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(logits(twin, ids), expected, rtol=1e-4, atol=1e-4)
