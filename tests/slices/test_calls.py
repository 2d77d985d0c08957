"""`pipe(...)`, `parallelize` and `generate` on slices."""

import copy

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline, parallelize
from pipehelper.batch import map_tensors, tensors
from pipehelper.runtime.state.snapshot import Snapshot
from tests.overlap import overlapping
from tests.slices.tools import CPUS, LENGTH, chunks_run, head_widths, llama, rows
from tests.support import assert_same_gradients
from tests.versions import cache_of, with_cache

pytestmark = pytest.mark.filterwarnings("error")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def assert_same_outputs(found, expected):
    assert type(found) is type(expected) and len(found) == len(expected)
    on_host = [each.cpu() for each in tensors(found, caches=True)]
    torch.testing.assert_close(on_host, tensors(expected, caches=True), **CLOSE)


def prompt(*args, **options):
    return {name: x for name, x in rows(*args, **options).items() if name != "labels"}


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True},
        {"return_dict": False},
        {"return_dict": False, "use_cache": False},
    ],
    ids=str,
)
def test_all_outputs_and_their_gradients(accelerators, options):
    model, batch = llama(), rows(3, left=[0, 4], right=[9]) | options
    reference, widths = copy.deepcopy(model), head_widths(model)
    with chunks_run(pipe := Pipeline(model, accelerators[:2], slices=3, chunks=2), 6):
        found, expected = pipe(**batch), reference(**batch)
    assert_same_outputs(found, expected)
    assert widths[-1] < LENGTH
    for output in (found, expected):
        sum(each.cpu().square().mean() for each in tensors(output, caches=True)).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("keep", [20, 70])
def test_logits_to_keep(keep):
    model, batch = llama(), prompt() | {"logits_to_keep": keep, "use_cache": False}
    reference, widths = copy.deepcopy(model), head_widths(model)
    with chunks_run(pipe := Pipeline(model, CPUS, slices=4), 4):
        found, expected = pipe(**batch), reference(**batch)
    assert_same_outputs(found, expected)
    assert widths[-1] <= min(keep, 13)
    found.logits.mean().backward()
    expected.logits.mean().backward()
    assert_same_gradients(model, reference)


def test_a_parallelized_model_with_any_loss_overlaps_both_ways(accelerators):
    model, ids = llama(), rows()["input_ids"]
    reference = copy.deepcopy(model)
    parallelize(model, accelerators[:2], slices=4)
    model(ids)
    with overlapping(model, backward=True):
        model(ids).logits.logsumexp((1, 2)).sum().backward()
    reference(ids).logits.logsumexp((1, 2)).sum().backward()
    assert_same_gradients(model, reference)


def test_embeddings_get_their_gradient_from_autograd_grad_and_from_a_second_backward_pass():
    def gradients_of(model):
        embeddings = given.clone().requires_grad_()
        loss = model(inputs_embeds=embeddings).logits[:, -1].square().sum()
        first = torch.autograd.grad(
            loss, [embeddings, model.model.layers[0].self_attn.k_proj.weight], None, True
        )
        loss.backward()
        return first, embeddings.grad

    model, given = llama(), torch.randn(1, LENGTH, 16)
    expected = gradients_of(copy.deepcopy(model))
    with chunks_run(Pipeline.of(parallelize(model, CPUS, slices=4)), 4):
        torch.testing.assert_close(gradients_of(model), expected, **CLOSE)


def test_a_head_that_pools_the_row_runs_whole_around_the_slices(accelerators):
    model, batch = llama(hf.LlamaForSequenceClassification), prompt(right=[20])
    reference = copy.deepcopy(model)
    with chunks_run(pipe := Pipeline(model, accelerators[:2], slices=4), 4):
        found, expected = (each(**batch, labels=torch.tensor([1])) for each in (pipe, reference))
    assert_same_outputs(found, expected)
    found.loss.backward()
    expected.loss.backward()
    assert_same_gradients(model, reference)


def test_the_callers_own_cache_is_filled():
    model, batch = llama(), prompt()
    reference, caches = copy.deepcopy(model), [hf.DynamicCache(), hf.DynamicCache()]
    with torch.inference_mode(), chunks_run(Pipeline.of(parallelize(model, CPUS, slices=4)), 4):
        found, expected = (
            m(**batch, **with_cache(c)) for m, c in zip((model, reference), caches, strict=True)
        )
    assert cache_of(found) is caches[0]
    assert_same_outputs(found, expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
def test_generate_gives_the_plain_tokens_and_cache_without_full_logits(accelerators, options):
    def generate(function):
        torch.manual_seed(3)
        return function(**batch, **options, max_new_tokens=4, return_dict_in_generate=True)

    model = llama(hf.Gemma3ForCausalLM, head_dim=8, sliding_window=9, sliding_window_pattern=2).eval()
    batch = prompt(2, left=[0, 20])
    # Virtual devices draw other numbers than the CPU does.
    plain = copy.deepcopy(model).to(accelerators[0])
    expected = generate(
        lambda **kwargs: plain.generate(**map_tensors(lambda x: x.to(accelerators[0]), kwargs))
    )
    widths = head_widths(model)
    pipe = Pipeline(
        model, [accelerators[0]] * 2 if options.get("do_sample") else accelerators[:2], slices=4, chunks=1
    )
    with chunks_run(pipe, 4):
        found = generate(pipe.generate)
    assert set(widths) == {1}
    on_host = [map_tensors(torch.Tensor.cpu, each, caches=True) for each in (found, expected)]
    assert_same_outputs(*on_host)


def test_the_prompt_overlaps_under_parallelize_and_with_eager_attention_on_padding():
    model, batch = llama(attn_implementation="eager").eval(), prompt(2, left=[0, 20])
    expected = model.generate(**batch, max_new_tokens=3)
    parallelize(model, CPUS, slices=4)
    model.generate(**batch, max_new_tokens=1)
    with overlapping(model):
        assert torch.equal(model.generate(**batch, max_new_tokens=3), expected)


def test_the_model_is_not_studied_again_for_every_prompt(accelerators, monkeypatch):
    model, batch = llama().eval(), prompt(1)
    pipe = Pipeline(
        model, accelerators[:2], slices=4, schedule="zb-h1"
    )  # which wraps small linear layers too
    for _ in range(2):  # a model's first call leaves traces on it
        pipe.generate(**batch, max_new_tokens=1)
    monkeypatch.setattr(Snapshot, "__init__", lambda *_: pytest.fail("the model was walked again"))
    with chunks_run(pipe, 4):
        pipe.generate(**batch, max_new_tokens=1)
