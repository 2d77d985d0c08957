"""Slices under the trainers of transformers and TRL, and on quantised weights."""

import copy

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline
from pipehelper.integrations.transformers import PipelineTrainer, attach, load
from tests import versions
from tests.integrations import quantised, tiny
from tests.integrations.trainers import assert_same_run, rows_of, weights
from tests.overlap import overlapping
from tests.slices.tools import chunks_run, llama, rows
from tests.support import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ONE_ROW = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "eval_strategy": "steps"}


def compare(build, build_ours):
    stock = build()
    start = weights(stock.model)
    stock.train()
    ours = build_ours()
    with overlapping(ours.model, backward=True), chunks_run(Pipeline.of(ours.model), 4):
        ours.train()
    assert_same_run(ours, stock, start)


@pytest.mark.parametrize("line", ["attach", "PipelineTrainer"])
def test_a_window_too_short_to_fill_the_devices(arguments, accelerators, line):
    def build(kind=hf.Trainer, wrap=lambda model: model):
        args = arguments(accelerators[0], **ONE_ROW, max_steps=1, eval_steps=1)
        return kind(wrap(copy.deepcopy(model)), args, train_dataset=data, eval_dataset=data[:1])

    def build_ours():
        if line == "attach":
            return attach(build(), accelerators[:2], slices=4)
        return build(PipelineTrainer, lambda model: Pipeline(model, accelerators[:2], slices=4))

    model, data = llama(), rows_of(rows(2, right=[0, 9]))
    compare(build, build_ours)


def test_sft_with_lora_checkpointing_and_a_fused_head(arguments, accelerators):
    trl, peft, datasets = map(pytest.importorskip, ["trl", "peft", "datasets"])

    def build():
        torch.manual_seed(1)
        settings = {"per_device_train_batch_size": 1, "bf16": False, versions.CHECKPOINTING: True}
        args = arguments(accelerators[0], trl.SFTConfig, packing=True, max_length=48, max_steps=1, **settings)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        return trl.SFTTrainer(
            copy.deepcopy(model), args, None, data, None, tiny.tokenizer(), peft_config=lora
        )

    model, documents = llama(), [rows(1, length)["input_ids"][0].tolist() for length in (48, 24, 24)]
    data = datasets.Dataset.from_dict({"input_ids": documents})  # a row of one document, and a row of two
    compare(build, lambda: attach(build(), accelerators[:2], slices=4))


@pytest.fixture
def _offline_and_uncompiled(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes looks for a kernel
    with torch.compiler.set_stance("force_eager"):  # its portable ones would be compiled for each shape
        yield


@pytest.mark.usefixtures("_offline_and_uncompiled")
@pytest.mark.parametrize("method", ["nf4", "torchao"])
def test_qlora(tmp_path, accelerators, method):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    batch, reference = rows(), adapted(quantised.on_one_device(tmp_path, method, accelerators[0]))
    reference(**{name: x.to(accelerators[0]) for name, x in batch.items()}).loss.backward()
    model = adapted(load(tmp_path, accelerators[:2], quantization_config=quantised.config(method)).model)
    with chunks_run(pipe := Pipeline(model, slices=4), 4):
        pipe.forward_backward(batch)
    assert_same_gradients(model, reference)
