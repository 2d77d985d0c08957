"""Adapters of peft train through a pipeline as they do on one device."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch.nn import functional

from pipehelper import Pipeline
from tests import versions
from tests.integrations import tiny
from tests.support import assert_same_gradients, assert_trains_like_unsplit, gradients

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHORT = {"max_new_tokens": 3, "min_new_tokens": 3}


def lora(model, **options):
    """With both factors random, so that both get a gradient."""
    defaults = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    return peft.get_peft_model(model, peft.LoraConfig(**{**defaults, **options}))


def checkpointed(model, reentrant):
    versions.enable_checkpointing(model, {"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


def test_lora_trains_and_the_base_stays_frozen(devices):
    model = lora(tiny.llama())
    # It defers weights.
    assert_trains_like_unsplit(model, devices, tiny.texts(), tiny.own_loss, schedule="zb-h1")
    assert all((gradient is None) != ("lora_" in name) for name, gradient in gradients(model).items())


@pytest.mark.parametrize("how", ["recompute", "checkpoints", "reentrant checkpoints"])
def test_recomputation_changes_no_gradient_even_with_dropout(devices, how):
    model, batch = lora(tiny.gpt2(dropout=0.1), lora_dropout=0.3, fan_in_fan_out=True), tiny.texts()
    kept = Pipeline(copy.deepcopy(model), devices, chunks=3, timeout=60)
    if how != "recompute":
        checkpointed(model, reentrant=how != "checkpoints")
    pipe, calls = Pipeline(model, devices, chunks=3, timeout=60, recompute=how == "recompute"), []
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(None))
    losses = set()
    for seed in range(2):
        for each in (kept, pipe):
            torch.manual_seed(seed)
            each.model.zero_grad()
            losses.add(round(float(each.forward_backward({**batch, "use_cache": False}).loss), 4))
        assert_same_gradients(model, kept.model)
    assert (len(losses), len(calls)) == (2, 2 * 3 * 2)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False),
        peft.LoraConfig(r=2, target_modules=["embed_tokens", "lm_head"], init_lora_weights=False),
        peft.LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False),
        peft.IA3Config(),
        peft.PromptTuningConfig(num_virtual_tokens=2),
        peft.PrefixTuningConfig(num_virtual_tokens=2),
    ],
    ids=["DoRA", "embedding and head", "modules_to_save", "IA3", "prompt tuning", "prefix tuning"],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_other_methods_train_and_generate(accelerators, config):
    config = copy.deepcopy(config)
    config.task_type = "CAUSAL_LM"
    model, batch, prompts = peft.get_peft_model(tiny.llama(), config), tiny.texts(), tiny.prompts()
    expected = copy.deepcopy(model).eval().generate(**prompts, **SHORT)
    pipe = assert_trains_like_unsplit(model, accelerators, batch, tiny.own_loss, chunks=2)
    model.eval()
    assert torch.equal(pipe.generate(**prompts, **SHORT), expected)


class Witness:
    def __init__(self, copies):
        self.copies = copies

    def __deepcopy__(self, memo):
        self.copies.append(None)


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
@pytest.mark.parametrize("rebuilt", [False, True], ids=["same pipeline", "new pipeline"])
def test_adapters_added_to_a_placed_model(accelerators, task, rebuilt):
    batch, base = tiny.texts(), tiny.llama()
    if task == "SEQ_CLS":  # peft trains a copy of the head
        base = tiny.llama(hf.LlamaForSequenceClassification, problem_type="single_label_classification")
        batch["labels"] = torch.randint(2, (7,))
    reference = lora(copy.deepcopy(base), task_type=task)
    reference(**batch).loss.backward()
    pipe = Pipeline(base, accelerators, chunks=3, timeout=60)
    with torch.no_grad():
        pipe(**batch)
    copies = []
    base.model.layers[0].witness = Witness(copies)

    model = lora(base, task_type=task)
    assert not copies, "the layers were copied along with the head"
    model.load_state_dict(reference.state_dict())
    if rebuilt:
        pipe = Pipeline(model, accelerators, chunks=3, timeout=60)
    for _ in range(2):
        model.zero_grad()
        pipe.forward_backward(batch)
        assert_same_gradients(model, reference)


def test_switching_adapters_between_steps(accelerators):
    reference, batch = lora(tiny.llama()), tiny.texts()
    reference.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
    pipe = Pipeline(copy.deepcopy(reference), accelerators, chunks=3, timeout=60)
    for name in ("default", "other", "default"):
        for model in (reference, pipe.model):
            model.set_adapter(name)
            model.zero_grad()
        reference(**batch).loss.backward()
        pipe.forward_backward(batch)
        assert_same_gradients(pipe.model, reference)


def test_each_row_with_its_own_adapter(accelerators):
    reference, prompts = lora(tiny.llama()).eval(), tiny.prompts()
    reference.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
    reference.eval()
    pipe = Pipeline(copy.deepcopy(reference), accelerators, chunks=2, timeout=60)
    prompts["adapter_names"] = ["default", "other", "__base__", "other", "default"]
    assert torch.equal(pipe.generate(**prompts, **SHORT), reference.generate(**prompts, **SHORT))
    with torch.no_grad(), pytest.warns(UserWarning, match="one at a time"):  # peft does it with hooks
        for _ in range(2):
            torch.testing.assert_close(
                pipe(**prompts).logits, reference(**prompts).logits, rtol=1e-4, atol=1e-4
            )


# Direct preference optimisation


def preferences():
    chosen, rejected = torch.randint(3, tiny.VOCABULARY, (2, 6, 5))
    return {"chosen": chosen, "rejected": rejected}


def margin(model, batch):
    def log_probability(ids):
        logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))

    return log_probability(batch["chosen"]) - log_probability(batch["rejected"])


def preference_loss(model, batch):
    return -functional.logsigmoid(0.1 * (margin(model, batch) - batch["reference"])).mean()


def test_a_loss_that_calls_the_model_twice(devices):
    model, batch = lora(tiny.llama()), preferences()
    with torch.no_grad(), model.disable_adapter():
        batch["reference"] = margin(model, batch)
    pipe = assert_trains_like_unsplit(model, devices, batch, preference_loss, chunks=2, recompute=2)
    with torch.no_grad(), model.disable_adapter():
        torch.testing.assert_close(margin(pipe, batch), batch["reference"], rtol=1e-4, atol=1e-4)


def test_a_loss_that_calls_the_model_twice_overlaps():
    model, batch = lora(tiny.llama()), {**preferences(), "reference": torch.zeros(6)}
    overlapping = tiny.overlap_check(model.base_model.model.model.layers)
    pipe = Pipeline(model, ["cpu", "cpu"], chunks=3, timeout=60)
    pipe.forward_backward(batch, preference_loss)
    with overlapping():
        pipe.forward_backward(batch, preference_loss)


def test_disabling_the_adapter_around_the_call_overlaps():
    model, ids = lora(tiny.llama()), preferences()["chosen"]
    overlapping = tiny.overlap_check(model.base_model.model.model.layers)
    pipe = Pipeline(model, ["cpu", "cpu"], chunks=3, timeout=60)
    with torch.no_grad(), model.disable_adapter():
        pipe(input_ids=ids, use_cache=False)
        with overlapping():
            pipe(input_ids=ids, use_cache=False)


@pytest.mark.parametrize("reference_first", [False, True])
def test_disabling_the_adapter_inside_the_loss_is_right_but_serial(accelerators, reference_first):
    devices = accelerators if reference_first else ["cpu", "cpu"]

    def reference_margin(model, batch):
        with torch.no_grad(), model.disable_adapter():
            return margin(model, batch)

    def loss(model, batch):
        if reference_first:
            return preference_loss(model, {**batch, "reference": reference_margin(model, batch)})
        return -functional.logsigmoid(0.1 * (margin(model, batch) - reference_margin(model, batch))).mean()

    with pytest.warns(UserWarning, match="disable.*one at a time"):
        assert_trains_like_unsplit(lora(tiny.llama()), devices, preferences(), loss, chunks=2, recompute=True)
