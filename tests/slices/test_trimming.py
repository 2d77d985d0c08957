"""Checked steps and calls leave out padding and unscored logits where nobody could tell."""

import copy
import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from pipehelper import Pipeline, parallelize
from pipehelper.slices.trimming import group_rows
from tests.integrations import tiny
from tests.overlap import overlapping
from tests.slices.tools import llama, rows
from tests.support import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PADDING, LENGTH = [24, 0, 30, 9, 31, 63, 2, 28], 64


def padded(prompt=20, **options):
    return rows(len(PADDING), LENGTH, right=PADDING, prompt=prompt, **options)


def work_of_exact_step(model, devices, batch, normalizer=None, **options):
    """The pipeline, and the shares of the batch's tokens that its last step embedded and gave the head."""
    reference, tokens = copy.deepcopy(model), {}
    expected = reference(**batch).loss
    expected.backward()
    for module in (model.get_input_embeddings(), head := model.get_output_embeddings() or model.score):
        tokens[module] = counts = []
        module.register_forward_pre_hook(lambda _, x, counts=counts: counts.append(x[0].shape[:2].numel()))
    pipe = Pipeline(model, devices, **{"check": True, "chunks": 4, "timeout": 60, **options})
    for _ in range(2):
        model.zero_grad(), *map(list.clear, tokens.values())
        result = pipe.forward_backward(batch, normalizer=normalizer)
        torch.testing.assert_close(result.loss.cpu(), expected.detach())
        assert_same_gradients(model, reference)
    size = batch["input_ids"].numel()
    return pipe, sum(tokens[model.get_input_embeddings()]) / size, sum(tokens[head]) / size


@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2])
def test_padding_and_prompts_are_left_out(accelerators, build):
    model, batch = build(), padded()
    scored = (batch["labels"] >= 0).sum().item()
    pipe, embedded, projected = work_of_exact_step(model, accelerators[:2], batch, normalizer=scored)
    assert embedded < 0.75 and projected < 0.4
    assert pipe.verify(batch)
    with overlapping(model, backward=True):
        assert pipe.forward_backward(batch).weight == scored


def test_a_count_left_padding_positions_and_several_turns():
    batch = padded(prompt=6, left=[3, 0, 5])
    batch["labels"][::2, 12:25] = -100
    batch |= {
        "position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0),
        "num_items_in_batch": 1000,
    }
    _, embedded, projected = work_of_exact_step(tiny.gpt2(), ["cpu"] * 2, batch)
    assert projected < embedded < 0.75


@pytest.mark.parametrize("takes", ["columns", "nothing"])
def test_a_head_that_keeps_fewer_kinds_of_positions(takes):
    class Older(hf.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels, logits_to_keep=0, **kwargs):
            if torch.is_tensor(logits_to_keep) and (takes == "nothing" or logits_to_keep.dim() > 1):
                logits_to_keep = logits_to_keep.numel() // len(input_ids)  # which are the wrong positions
            inputs = {"attention_mask": attention_mask, "labels": labels, "logits_to_keep": logits_to_keep}
            return super().forward(input_ids, **inputs, **kwargs)

    _, embedded, projected = work_of_exact_step(tiny.llama(Older), ["cpu"] * 2, padded())
    assert embedded < 0.75 and (projected < embedded) == (takes == "columns")


def stretching():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    return tiny.llama(rope_parameters=rope, max_position_embeddings=40)


@pytest.mark.parametrize("case", ["bidirectional", "stretching", "unchecked", "scored padding"])
@pytest.mark.filterwarnings("default")
def test_what_could_tell_the_difference_is_not_trimmed(case):
    builds = {"bidirectional": lambda: tiny.bert(hf.BertForMaskedLM), "stretching": stretching}
    batch = padded()
    if case == "scored padding":
        batch["labels"][:, 20:] = batch["input_ids"][:, 20:]
    model = builds.get(case, tiny.llama)()
    assert work_of_exact_step(model, ["cpu"] * 2, batch, check=case != "unchecked")[1] == 1


class OwnKernel(torch.autograd.Function):
    """A loss that reads the logits where autograd does not look, as Liger's does."""

    @staticmethod
    def forward(ctx, logits, targets):
        with torch.enable_grad():
            loss = nn.functional.cross_entropy(leaf := logits.detach().requires_grad_(), targets)
        (ctx.gradient,) = torch.autograd.grad(loss, leaf)
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradient * gradient, None


def with_own_kernel():
    def loss(logits, labels, shift_labels=None, **_):
        targets = labels.roll(-1, 1) if shift_labels is None else shift_labels
        return OwnKernel.apply(logits.flatten(0, 1), targets.flatten())

    model = llama()
    model.loss_function = loss
    return model


def overwriting():
    model = llama()
    model.loss_function = lambda logits, **options: (logits.mul_(1.001), ForCausalLMLoss(logits, **options))[
        1
    ]
    return model


def capped():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": tiny.VOCABULARY}
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**sizes, **heads, final_logit_softcapping=0.1))


@pytest.mark.skipif(not hasattr(nn.functional, "linear_cross_entropy"), reason="needs torch 2.13")
@pytest.mark.parametrize(
    ("build", "is_used"),
    [
        (partial(llama, tie_word_embeddings=True), True),
        (capped, False),
        (overwriting, False),
        (with_own_kernel, False),
    ],
    ids=["tied", "capped", "overwritten", "own kernel"],
)
def test_a_large_head_runs_in_pieces_where_only_a_plain_loss_reads_it(
    accelerators, monkeypatch, build, is_used
):
    monkeypatch.setattr("pipehelper.slices.head.LOGITS_AT_ONCE", 8 * tiny.VOCABULARY)
    model, batch = build(), padded()
    pipe, *_ = work_of_exact_step(model, accelerators[:2], batch)
    spy = mock.patch.object(nn.functional, "linear_cross_entropy", wraps=nn.functional.linear_cross_entropy)
    with spy as fused, overlapping(model, backward=True):
        pipe.forward_backward(batch)
    assert fused.call_count == 4 * is_used


class Scores(hf.LlamaForCausalLM):
    """Returns a loss and each label's log-probability, which `fill` replaces where there is no label."""

    fill = 0.0

    def forward(self, input_ids, attention_mask, labels, shift_labels=None, **kwargs):
        logits = super().forward(input_ids, attention_mask, **kwargs).logits
        if shift_labels is None:
            logits, shift_labels = logits[:, :-1], labels[:, 1:]
        losses = nn.functional.cross_entropy(logits.mT, shift_labels, reduction="none")
        is_scored = shift_labels != -100
        return {"loss": losses.sum() / is_scored.sum(), "scores": torch.where(is_scored, -losses, self.fill)}


@pytest.mark.parametrize(("kind", "fill"), [(Scores, 0.0), (Scores, 1e-6), (hf.LlamaForCausalLM, None)])
def test_a_call_is_trimmed_only_if_its_outputs_are_zero_for_padding(accelerators, kind, fill):
    model, batch, embedded = tiny.llama(kind, num_hidden_layers=2), padded() | {"use_cache": False}, []
    model.fill, name = fill, "logits" if fill is None else "scores"
    reference = copy.deepcopy(model)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: embedded.append(x[0].numel()))
    parallelize(model, accelerators[:2], chunks=4, timeout=60)

    def run(model):
        model.zero_grad(), embedded.clear()
        output = model(**batch)
        (output["loss"] + output[name].sin().mean()).backward()
        return output["loss"], output[name]

    expected = run(reference)
    for _ in range(2):
        with overlapping(model, backward=True):
            torch.testing.assert_close(run(model), expected)
        assert_same_gradients(model, reference)
    assert (sum(embedded) < 0.8 * batch["input_ids"].numel()) == (fill == 0)


def test_groups_are_as_even_as_any_other_cut_of_the_sorted_rows():
    draw = random.Random(0)
    for _ in range(200):
        lengths, most = [*draw.choices([0, 8, 16, 24, 64], k=draw.randint(0, 7)), 8], draw.randint(1, 4)
        groups, live = group_rows(lengths, most), sorted(filter(None, lengths), reverse=True)
        assert len(groups) <= most
        assert sorted(itertools.chain(*groups)) == [row for row, length in enumerate(lengths) if length]
        cuts = itertools.combinations_with_replacement(range(len(live)), most - 1)
        spans = (itertools.pairwise([0, *each, len(live)]) for each in cuts)
        best = min(max((stop - start) * live[start] for start, stop in each) for each in spans)
        assert max(len(each) * max(lengths[row] for row in each) for each in groups) == best
