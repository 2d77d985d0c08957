"""`forward_backward` on slices, against the plain model."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn import functional

from pipehelper import Chunks, Pipeline
from tests.integrations import tiny
from tests.overlap import overlapping
from tests.slices.tools import (
    CPUS,
    LENGTH,
    assert_same_step,
    assert_slices_exactly,
    chunks_run,
    llama,
    packed,
    rows,
)
from tests.support import assert_same_gradients, gradients
from tests.versions import enable_checkpointing

pytestmark = pytest.mark.filterwarnings("error")


def test_one_row_is_exact_and_overlaps(accelerators):
    batch, model = rows(), tiny.llama()
    pipe = assert_slices_exactly(model, accelerators, batch)
    with overlapping(model, backward=True):
        result = pipe.forward_backward(batch)
    assert (result.weight, result.chunk_losses.shape, result.extras) == (LENGTH - 1, (1,), [None])
    assert pipe.verify(batch)


@pytest.mark.parametrize("schedule", ["zb-v", "sequential"])
def test_rows_and_slices_combine(schedule):
    batch, model = rows(3, right=[0, 9, 30]), llama(num_hidden_layers=4 if schedule == "zb-v" else 2)
    parts = [{name: x[part] for name, x in batch.items()} for part in (slice(2), slice(2, 3))]
    expected = torch.stack([model(**part).loss.detach() for part in parts])
    pipe = assert_slices_exactly(model, CPUS, batch, pieces=4, slices=2, chunks=2, schedule=schedule)
    torch.testing.assert_close(pipe.forward_backward(batch).chunk_losses, expected)


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(lambda: rows(3, left=[3, 31], right=[0, 0, 40]), id="both sides"),
        pytest.param(lambda: rows(2, prompt=LENGTH - 3), id="a prompt that fills three slices"),
    ],
)
def test_padding_and_masked_prompts(accelerators, batch):
    assert_slices_exactly(llama(), accelerators[:2], batch(), chunks=1)


@pytest.mark.parametrize(("attention", "window"), [("sdpa", 35), ("eager", 4)])
def test_sliding_windows_shorter_and_longer_than_the_checked_row(attention, window):
    model = llama(hf.MistralForCausalLM, sliding_window=window, attn_implementation=attention)
    assert_slices_exactly(model, CPUS, rows(2, right=[0, 7]), chunks=1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_documents_stay_apart(attention):
    pipe = assert_slices_exactly(llama(attn_implementation=attention), CPUS, packed([3, 40, 7]), pieces=5)
    for lengths, pieces in [([[6] * 8 + [1, 1]], 4), ([[25, 25], [50]], 8)]:
        with chunks_run(pipe, pieces):
            assert_same_step(pipe, packed(*lengths))


def test_packed_documents_that_the_plain_model_lets_mix_are_mixed():
    assert_slices_exactly(llama(), CPUS, packed([20, 30]) | {"use_cache": True})


def test_a_flattening_collator():
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": torch.randint(3, 40, (n,)).tolist()} for n in (24, 26)])
    assert_slices_exactly(llama(use_cache=False), CPUS, batch)


def test_the_models_own_reentrant_checkpointing_still_saves_memory(accelerators):
    """`test_faults.py` has the other kind."""
    model, calls = llama(), []
    enable_checkpointing(model, {"use_reentrant": True})
    model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    pipe = assert_slices_exactly(model, accelerators[:2], batch := packed([12, 38]), pieces=4)
    calls.clear()
    pipe.forward_backward(batch)
    assert len(calls) == 2 * 4
    assert model.model.layers[0].gradient_checkpointing


def gpt2(dropout=0.0):
    model = tiny.gpt2(dropout)
    model.config.n_layer = 2
    return type(model)(model.config)


def test_dropout_repeats_and_is_replayed(accelerators):
    def step(pipe):
        torch.manual_seed(1)
        model.zero_grad()
        with chunks_run(pipe, 4):
            return pipe.forward_backward(batch).loss.item(), gradients(model)

    model, batch = gpt2(dropout=0.3), rows()
    without_dropout = model.eval()(**batch).loss.item()
    pipe = Pipeline(model.train(), accelerators[:2], slices=4)
    expected = step(pipe)
    assert abs(expected[0] - without_dropout) > 1e-3
    torch.testing.assert_close(step(pipe), expected, rtol=0, atol=0)
    torch.testing.assert_close(step(Pipeline(model, accelerators[:2], slices=4, recompute=True)), expected)


def test_recompute_with_lora_that_leaves_the_first_keys_without_a_gradient(accelerators):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    assert_slices_exactly(
        peft.get_peft_model(llama(), config), accelerators[:2], rows(left=[4], prompt=30), recompute=True
    )


def test_autocast(accelerators):
    model, batch = llama(), rows()
    reference, kind = copy.deepcopy(model), torch.device(accelerators[0]).type
    reference(**batch).loss.backward()
    pipe = Pipeline(model, accelerators[:2], slices=4)
    with torch.autocast(kind, torch.bfloat16), chunks_run(pipe, 4):
        pipe.forward_backward(batch)
    for name, expected in gradients(reference).items():
        assert 0 < (gradients(model)[name] - expected).norm() < 0.1 * expected.norm()


def test_a_count_a_normalizer_and_a_scaler():
    model, batch = llama(), rows(2, right=[0, 20])
    pipe = assert_slices_exactly(
        model, CPUS, batch | {"num_items_in_batch": 200}, pieces=4, slices=2, chunks=2, schedule="1f1b"
    )
    model.zero_grad()
    reference = copy.deepcopy(model)
    (reference(**batch).loss * 78 / 100 * 8).backward()
    result = pipe.forward_backward(batch, normalizer=100, scaler=torch.amp.GradScaler("cpu", init_scale=8))
    assert result.weight == 78
    assert_same_gradients(model, reference)


def test_chunks_of_unequal_lengths_and_one_without_labels():
    model, pieces = llama(), [rows(length=40), rows(prompt=LENGTH), rows(length=3)]
    reference = copy.deepcopy(model)
    ((39 * reference(**pieces[0]).loss + 2 * reference(**pieces[2]).loss) / 41).backward()
    with chunks_run(pipe := Pipeline(model, CPUS, slices=4), 5):
        assert pipe.forward_backward(Chunks(pieces)).chunk_losses[1] == 0
    assert_same_gradients(model, reference)


def test_a_head_that_does_not_shift():
    model = llama(hf.LlamaForTokenClassification, num_labels=3, classifier_dropout=0.0)
    batch = rows()
    assert_slices_exactly(model, CPUS, batch | {"labels": batch["labels"] % 3})


def test_a_load_balancing_loss_is_taken_over_the_whole_row():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert_slices_exactly(llama(hf.MixtralForCausalLM, **options), CPUS, rows(2), chunks=1, whole_head=True)


def test_a_compute_loss_is_called_once_for_the_whole_row_even_with_the_check():
    def compute_loss(model, batch):
        logits = model(batch[0]).logits
        calls.append(logits.shape[1])
        return functional.cross_entropy(logits.mean(1), batch[1])

    calls, batch = [], (rows()["input_ids"], torch.tensor([5]))
    pipe = assert_slices_exactly(llama(), CPUS, batch, compute_loss, check=True)
    assert calls == [LENGTH] * 3
    assert pipe.verify(batch, compute_loss)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_that_waits_for_a_gradient_runs_once(register):
    model, batch, calls = llama(), rows(), []
    pipe = Pipeline(model, CPUS, slices=4)
    for weight in (model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight):
        getattr(weight, register)(calls.append)
    with chunks_run(pipe, 4):
        pipe.forward_backward(batch)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("count", "length", "options", "expected"),
    [
        (1, 1024, {}, 5),
        (2, 1024, {}, 8),
        (4, 512, {}, 4),
        (1, 200, {}, 1),
        (1, 1024, {"slices": 1}, 1),
        (1, 1024, {"chunks": 1}, 1),
    ],
)
def test_by_default_long_rows_are_sliced_where_they_are_too_few(count, length, options, expected):
    model = llama(hidden_size=32, intermediate_size=1024)
    with torch.no_grad(), chunks_run(pipe := Pipeline(model, CPUS, **options), expected):
        pipe.forward_backward(rows(count, length))
