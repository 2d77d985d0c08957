"""With `attach`, TRL's trainers overlap, and end with their stock weights and metrics."""

import copy
import random
from contextlib import nullcontext

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from accelerate import dispatch_model

from pipehelper import parallelize
from pipehelper.integrations.transformers import attach
from tests import versions
from tests.integrations import tiny
from tests.integrations.trainers import assert_same_run, weights
from tests.overlap import overlapping

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = [torch.device("cpu")] * 2
ONE_ROW = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "per_device_eval_batch_size": 1,
}
ONE_BATCH = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 3}


def table(*columns, rows=24):
    draw = random.Random(0)

    def text():
        return "".join(f"{draw.choice(tiny.WORDS)} " for _ in range(draw.randint(2, 9)))

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(rows)])


def lora():
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)


@pytest.fixture
def compare(arguments):
    """Train with and without the line. `extras` makes the arguments that two trainers cannot share."""
    datasets.disable_progress_bars()

    def run(kind, config, model, data, devices, settings, extras=dict, tolerance=1e-5, before=None):
        def build(model):
            torch.manual_seed(1)
            args = arguments(devices[0], config, **{"max_steps": 3, "bf16": False, **settings})
            shared = {"train_dataset": data, "eval_dataset": data.select(range(5))}
            return kind(model, args=args, processing_class=tiny.tokenizer(), **shared, **extras())

        stock = build(copy.deepcopy(model))
        start = weights(stock.model)
        stock.train()
        if before is None:
            ours = attach(build(model), devices, chunks=4, timeout=60)
        else:
            ours = attach(build(before(model, devices, chunks=4, timeout=60)))
        with overlapping(ours.model, backward=True):
            ours.train()
        assert_same_run(ours, stock, start, tolerance)
        assert {parameter.device for parameter in ours.model.parameters()} == set(devices)
        return ours

    return run


@pytest.fixture
def sft(compare):
    def run(devices, settings, model=None, **options):
        data = table("prompt", "completion", rows=48 if settings.get("packing") else 24)
        return compare(
            trl.SFTTrainer, trl.SFTConfig, model or tiny.llama(), data, devices, settings, **options
        )

    return run


@pytest.mark.parametrize("shape", [ONE_ROW, ONE_BATCH], ids=["one row", "one batch"])
def test_sft(sft, devices, shape):
    ours = sft(devices[:2], {**shape, **EVALUATES})
    with overlapping(ours.model):
        ours.evaluate()


def test_sft_in_its_default_precision(sft, accelerators):
    sft(accelerators, {**ONE_ROW, "bf16": True}, tolerance=3e-3)


@pytest.mark.parametrize("before", [None, parallelize])
def test_sft_with_lora_and_a_tied_head(sft, accelerators, before):
    model = tiny.llama(tie_word_embeddings=True)
    sft(accelerators, ONE_ROW, model, extras=lambda: {"peft_config": lora()}, before=before)


def test_sft_on_a_model_that_was_parallelized_first(sft, accelerators):
    sft(accelerators, ONE_BATCH, tiny.llama(tie_word_embeddings=True), before=parallelize)


@pytest.mark.parametrize("shape", [ONE_ROW, ONE_BATCH], ids=["one row", "one batch"])
@pytest.mark.parametrize("setting", ["packing", "padding_free"])
def test_sft_without_padding(sft, accelerators, shape, setting):
    settings = {**shape, setting: True, "max_length": 32 if setting == "packing" else None}
    # TRL's head drops the last token of whatever row it gets, so only the model beneath it can be cut.
    is_one_row = shape is ONE_BATCH and setting == "padding_free"
    with pytest.warns(match="only the calls of model") if is_one_row else nullcontext():
        sft(accelerators[:2] if setting == "packing" else CPU, settings)


def test_sft_offloads_activations(arguments, accelerators, virtual):
    def train(offloads):
        torch.manual_seed(0)
        settings = {**ONE_ROW, "activation_offloading": offloads, versions.CHECKPOINTING: False}
        args = arguments(accelerators[0], trl.SFTConfig, **settings, bf16=False)
        model = tiny.llama(hidden_size=64, intermediate_size=256)
        trainer = trl.SFTTrainer(model, args, train_dataset=table("text"), processing_class=tiny.tokenizer())
        attach(trainer, accelerators, timeout=60)
        with virtual.trace() as log, overlapping(model, backward=True):
            trainer.train()
        return weights(model), sum(entry.kind == "copy" for entry in log)

    (expected, copies), (found, more_copies) = train(False), train(True)
    torch.testing.assert_close(found, expected)
    assert more_copies > 2 * copies


PAIRS = "prompt", "chosen", "rejected"


@pytest.mark.parametrize("shape", [ONE_ROW, ONE_BATCH], ids=["one row", "one batch"])
@pytest.mark.parametrize("reference", ["adapter", "model"])
def test_dpo(compare, accelerators, shape, reference):
    other = tiny.llama()
    devices = CPU if (reference == "model") == (shape is ONE_ROW) else accelerators[:2]

    def extras():
        return {"peft_config": lora()} if reference == "adapter" else {"ref_model": copy.deepcopy(other)}

    ours = compare(
        trl.DPOTrainer, trl.DPOConfig, tiny.llama(), table(*PAIRS), devices, shape | EVALUATES, extras
    )
    with overlapping(ours.ref_model or ours.model):
        ours.evaluate()


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_padding_is_trimmed(compare, accelerators, method):
    embedded, model = [], tiny.llama(num_hidden_layers=2)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: embedded.append(x[0].shape[1]))
    kind, config = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
    data, settings = table(*(PAIRS if method == "DPO" else ("prompt", "completion"))), {"max_steps": 2}
    settings |= {**ONE_BATCH, "pad_to_multiple_of": 48}
    compare(kind, config, model, data, accelerators[:2], settings, lambda: {"peft_config": lora()})
    assert embedded[0] == 48 and embedded[-1] == 32


@pytest.mark.parametrize("shape", [ONE_ROW, ONE_BATCH], ids=["one row", "one batch"])
def test_a_reward_model(compare, accelerators, shape):
    model = tiny.llama(hf.LlamaForSequenceClassification, num_labels=1)
    devices = CPU if shape is ONE_ROW else accelerators[:2]
    compare(trl.RewardTrainer, trl.RewardConfig, model, table(*PAIRS), devices, shape | EVALUATES)


@pytest.mark.parametrize("reference", ["adapter", "model"])
def test_grpo(compare, accelerators, tmp_path, reference):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    def extras():
        return {"reward_funcs": reward, "peft_config": lora() if reference == "adapter" else None}

    tiny.llama().save_pretrained(tmp_path / "model")
    model = hf.LlamaForCausalLM.from_pretrained(tmp_path / "model")
    devices = accelerators[:2] if reference == "adapter" else CPU
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_generations": 2}
    settings |= {"max_completion_length": 4, "beta": 0.1, "max_steps": 2}
    compare(trl.GRPOTrainer, trl.GRPOConfig, model, table("prompt"), devices, settings, extras)


def dispatched(model, devices):
    last = {f"model.layers.{index}": devices[index > 2] for index in range(4)}
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], devices[0])
    return dispatch_model(model, first | last | dict.fromkeys(["model.norm", "lm_head"], devices[1]))


def test_sft_on_a_model_that_accelerate_has_dispatched(sft, accelerators):
    sft(accelerators[:2], ONE_ROW, before=lambda model, devices, **_: dispatched(model, devices))


def test_a_reference_lies_layer_for_layer_with_the_policy(arguments, accelerators):
    args = arguments(
        accelerators[0], trl.DPOConfig, **ONE_ROW, bf16=False, sync_ref_model=True, ref_model_sync_steps=1
    )
    model, reference = tiny.llama(), dispatched(tiny.llama(), accelerators[2:])
    trainer = trl.DPOTrainer(
        model, reference, args, train_dataset=table(*PAIRS), processing_class=tiny.tokenizer()
    )
    attach(trainer, accelerators[:2], balance=[1, 3])
    with overlapping(model, backward=True):
        trainer.train()
    assert [each.device for each in reference.parameters()] == [each.device for each in model.parameters()]
