"""What passes a comparison on a short row, and would still give another result on a long one."""

import copy
import itertools

import pytest
import torch
import transformers as hf
from torch.nn import functional

from pipehelper import Pipeline
from tests.integrations import tiny
from tests.slices.tools import (
    CPUS,
    LENGTH,
    assert_runs_unsliced,
    assert_same_step,
    chunks_run,
    llama,
    packed,
    rows,
)
from tests.support import assert_same_gradients


def sliced_once(model, batch):
    with chunks_run(pipe := Pipeline(model, CPUS, slices=4), 4):
        assert_same_step(pipe, batch)
    return pipe


def assert_gives_up(pipe, batch, cause, compute_loss=None):
    with pytest.warns(UserWarning, match=f"not sliced.*{cause}"):
        assert_same_step(pipe, batch, compute_loss)


@pytest.mark.skipif(hf.__version__.startswith("5.17."), reason="its Doge is not causal without a mask")
def test_a_setting_with_which_the_length_is_compared():
    pipe = sliced_once(llama(hf.DogeForCausalLM, keep_window_size=40), rows(length=40))
    assert_gives_up(pipe, rows(), "keep_window_size, which is 40")
    assert type(pipe.model.config.keep_window_size) is int


def test_a_configuration_that_changes_after_the_check():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0], "factor": 2.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 60, **factors}
    pipe = sliced_once(llama(rope_parameters=rope, max_position_embeddings=120), rows())
    pipe.model.config.rope_parameters["original_max_position_embeddings"] = 40
    assert_gives_up(pipe, rows(), "positions depend")


def test_rows_that_keep_growing_are_checked_once():
    def count(*_):
        next(calls)  # a trial would undo an append to a list

    model, calls = llama(), itertools.count()
    model.model.norm.register_forward_pre_hook(count)
    pipe = Pipeline(model, CPUS, slices=4)
    with torch.no_grad():
        pipe(**rows(length=40))
        before = next(calls) + 1
        pipe(**rows(length=60))
    assert next(calls) - before == 4


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_edits_late_tokens(in_place):
    def steer(module, args, output):
        edited = output if in_place else output.clone()
        edited[:, 35:] += 1
        return None if in_place else edited

    model, ids = llama(), rows()["input_ids"]
    model.model.layers[0].register_forward_hook(steer)
    with torch.inference_mode(), pytest.warns(UserWarning, match="hook edits.*layers.0"):
        expected = model(ids).logits
        torch.testing.assert_close(Pipeline(model, CPUS, slices=4)(ids).logits, expected)
    assert list(model.model.layers[0]._forward_hooks.values()) == [steer]


def test_a_switch_to_an_adapter_that_some_tokens_activate():
    peft = pytest.importorskip("peft")
    options = {"init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model, ids = peft.get_peft_model(llama(), peft.LoraConfig(**options)), rows()["input_ids"]
    model.add_adapter("late", peft.LoraConfig(alora_invocation_tokens=[2, 1, 2], **options))
    pipe, ids[0, 3:6] = Pipeline(model.requires_grad_(False), CPUS, slices=4), torch.tensor([2, 1, 2])
    with chunks_run(pipe, 4):
        pipe(input_ids=ids)
    model.set_adapter("late", inference_mode=True)
    with pytest.warns(UserWarning, match="hook edits"):
        torch.testing.assert_close(pipe(input_ids=ids).logits, model(input_ids=ids).logits)


def test_positions_that_skip_a_padding_token():
    sizes = {**tiny.TOKENS, **tiny.SIZES, "num_hidden_layers": 2, "initializer_range": 0.2}
    model, batch = hf.RobertaForCausalLM(hf.RobertaConfig(**sizes, is_decoder=True)).eval(), rows()
    pipe = sliced_once(model, batch)
    batch["input_ids"][0, 2] = tiny.PAD
    assert_gives_up(pipe, batch, "positions skip it")


class SeesAheadWithinAType(hf.LlamaForCausalLM):
    """As a model does among the tokens of an image."""

    def forward(self, input_ids, token_type_ids, **kwargs):
        embeddings, inside = self.model.embed_tokens(input_ids), token_type_ids[..., None]
        return super().forward(
            inputs_embeds=embeddings + inside * (embeddings * inside).sum(1, True), **kwargs
        )


def test_a_type_of_token_that_only_a_later_batch_has():
    batch = rows() | {"token_type_ids": torch.zeros(1, LENGTH, dtype=torch.long)}
    pipe = sliced_once(llama(SeesAheadWithinAType), batch)
    batch["token_type_ids"][0, [2, 41]] = 1
    with chunks_run(pipe, 4):  # its decoder still is sliced
        assert_same_step(pipe, batch)


def test_layers_that_count_columns_in_a_packed_row():
    sizes = {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2, "no_rope_layer_interval": 2}
    model = llama(hf.Llama4ForCausalLM, floor_scale=35, **sizes)
    assert_runs_unsliced(model, packed([20, 30]), "across packed documents")


def test_a_model_that_rebuilds_its_attention_for_a_short_row():
    sizes = {**tiny.TOKENS, **tiny.SIZES, "num_hidden_layers": 2, "block_size": 4, "num_random_blocks": 2}
    model = hf.BigBirdForCausalLM(hf.BigBirdConfig(**sizes, sep_token_id=3, is_decoder=True)).eval()
    with torch.no_grad(), pytest.warns(UserWarning, match="replaces some of its modules"):
        Pipeline(model, CPUS, slices=4)(rows(length=48)["input_ids"], use_cache=False)
    assert model.bert.attention_type == "block_sparse"


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda x, y: functional.cross_entropy(x, y, torch.arange(40.0)), id="class weights"),
        pytest.param(
            lambda x, y: functional.cross_entropy(x, y.where(y >= 0, 7), ignore_index=7), id="an index"
        ),
        pytest.param(lambda x, y: functional.cross_entropy(x, y.where(y != tiny.PAD, -100)), id="padding"),
    ],
)
def test_a_loss_that_counts_some_labels_less(loss):
    def loss_function(logits, labels, shift_labels=None, **_):
        targets = functional.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
        return loss(logits[0], targets[0])

    model, batch = llama(), rows()
    model.loss_function, batch["labels"][0, 3:7], batch["labels"][0, 30:34] = loss_function, 7, tiny.PAD
    sliced_once(model, batch)  # by its decoder


def penalty(model, batch):
    embeddings = model.model.embed_tokens(batch.pop("input_ids"))
    loss = model(inputs_embeds=embeddings, **batch).loss
    return loss + torch.autograd.grad(loss, embeddings, create_graph=True)[0].square().sum()


def saliency(model, batch):
    output = model(**batch, output_hidden_states=True)
    return output.loss * torch.autograd.grad(output.loss, output.hidden_states[1], None, True)[0].norm()


def scaled_logits(model, batch):
    output = model(**batch)
    output.logits.register_hook(lambda gradient: 2 * gradient)
    return output.loss


@pytest.mark.parametrize("compute_loss", [penalty, saliency, scaled_logits])
def test_a_loss_that_needs_the_graph_runs_again_once(compute_loss):
    pipe, batch = Pipeline(llama(attn_implementation="eager"), CPUS, slices=4), rows()
    assert_gives_up(pipe, batch, "gradients of its own", compute_loss)
    with chunks_run(pipe, 1):
        pipe.forward_backward(batch, compute_loss)


def test_a_hook_on_the_logits_of_a_call_gets_a_warning():
    output = Pipeline(llama(), CPUS, slices=4)(**rows())
    output.logits.retain_grad()
    with pytest.warns(UserWarning, match="has a hook.*slices=1"):
        output.loss.backward()


class Surprising(hf.LlamaForCausalLM):
    """One token makes it bidirectional."""

    def forward(self, input_ids, **kwargs):
        return super().forward(input_ids, **kwargs, **{"is_causal": False} if 2 in input_ids else {})


@pytest.mark.parametrize("row", [0, 1], ids=["before any gradient", "after some"])
def test_a_step_that_fails_in_slices_is_right_or_says_what_to_do(row):
    pipe, batch = Pipeline(llama(Surprising), CPUS, slices=4, chunks=2), rows(2)
    with chunks_run(pipe, 8):
        pipe.forward_backward(batch)
    batch["input_ids"][row, -1] = 2
    reference = copy.deepcopy(pipe.model)
    reference.zero_grad()
    for each in (0, 1):
        (reference(**{name: x[[each]] for name, x in batch.items()}).loss / 2).backward()
    with pytest.warns(UserWarning, match="not sliced"):
        if row:
            with pytest.raises(ValueError, match="Zero the gradients and repeat"):
                pipe.forward_backward(batch)
        pipe.model.zero_grad()
        pipe.forward_backward(batch)
    assert_same_gradients(pipe.model, reference)
