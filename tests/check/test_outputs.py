"""With `check=True`, `pipe(...)` returns what the plain model returns for the whole batch."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from tests import versions
from tests.check.test_losses import CPU, UNCUT, Penalty
from tests.check.tools import assert_calls_match, assert_steps_match, checked, said
from tests.integrations import tiny
from tests.support import WIDTH, mlp
from tests.training.tools import Apply, assert_close, layers_with


class Headed(nn.Module):
    """Layers, and a `head(y, **others)` that makes the outputs."""

    def __init__(self, head, body=None):
        super().__init__()
        self.body, self.head = body or mlp(4), head

    def forward(self, x, **others):
        return self.head(self.body(x), **others)


def rows(count=8, **others):
    return {"x": torch.randn(count, 5, WIDTH), **others}


HEADS = {
    "rows in another dimension": lambda y: (y.transpose(0, 1), y.permute(2, 1, 0)),
    "two sizes like a chunk's rows": lambda y: y[:, :2, :2].transpose(0, 1),
    "flattened": lambda y: y.flatten(0, 1),
    "some of each row": lambda y: y[y[..., 0] > y[..., 1]],
    "a sum and a mean with no telling names": lambda y: {"y": y, "a": y.sum(), "b": y.mean()},
    "a mean for each feature": lambda y: (y, y.mean((0, 1))),
    "a count": lambda y: (y, (y > 0).sum()),
    "a constant": lambda y: (y, torch.arange(2.0), 3, "text", None),
    "a list of rows": lambda y: [{"row": row} for row in y],
    "a list of two layers": lambda y: [y, 2 * y],
}


@pytest.mark.parametrize("name", HEADS)
def test_each_output_is_joined_as_the_whole_run_showed(devices, name):
    assert_calls_match(Headed(HEADS[name]), devices, [rows(), rows(13), rows()])


def test_a_masked_mean_among_the_outputs(devices):
    def call(count):
        return rows(count, mask=torch.arange(5) < torch.randint(1, 6, (count, 1)))

    full = rows(mask=torch.ones(8, 5, dtype=torch.bool))
    model = Headed(lambda y, mask: (y, y[mask].square().mean()))
    assert_calls_match(model, devices, [full, call(8), call(12)])


COUPLED = {
    "rows by rows": lambda y: y[:, 0] @ y[:, 1].T,
    "a maximum": lambda y: (y, y.max()),
    "time first and flattened": lambda y: y.transpose(0, 1).flatten(0, 1),
    "the number of rows": lambda y: (y, len(y)),
    "a penalty in the backward pass": lambda y: Penalty.apply(y, y.square().mean()),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_head_that_couples_rows_runs_whole_and_the_body_overlaps(devices, name):
    model = Headed(COUPLED[name])
    assert_calls_match(model, devices, [rows(), rows(12)], fallback="only the calls of body")


@pytest.mark.parametrize("grad", [True, False])
def test_layers_that_couple_rows_run_uncut(devices, grad):
    model = Headed(lambda y: y, layers_with(lambda: [Apply(lambda x: x - x.mean(0) / 2)]))
    with torch.set_grad_enabled(grad):
        assert_calls_match(model, devices, [rows()], fallback=UNCUT, overlap=False)


def test_in_inference_mode(devices):
    model, batch = Headed(HEADS["a mean for each feature"]), rows()
    expected, pipe = model(**batch), checked(model, devices)
    with torch.inference_mode():
        assert_close(pipe(**batch), expected)
    assert not pipe.fallbacks


def test_a_later_batch_that_breaks_the_rules_runs_uncut():
    model = Headed(lambda y, share: y[:, : int(5 * share.max())])
    calls = [rows(share=torch.full((8,), 0.9)), rows(share=torch.linspace(0.2, 1, 8))]
    reference, pipe = copy.deepcopy(model), checked(model, CPU)
    with said() as texts:
        for call in calls:
            assert_close(pipe(**call), reference(**call))
    assert texts == list(pipe.fallbacks) and "do not line up" in texts[0]


def test_the_first_padded_batch_is_checked_too():
    model = Headed(lambda y, lengths: y[:, : lengths.max()].mean(1))
    calls = [rows(lengths=torch.full((8,), 4)), rows(lengths=torch.arange(8) // 2 + 1)]
    assert_calls_match(model, CPU, calls, fallback="only the calls of body")


def test_a_load_balancing_loss_is_never_taken_for_rounding():
    model = tiny.llama(hf.MixtralForCausalLM, num_local_experts=4, router_aux_loss_coef=1e-6).bfloat16()
    with pytest.warns(UserWarning, match="only the calls of model inside"):
        checked(model, CPU).forward_backward({**tiny.texts(rows=8), "output_router_logits": True})


def test_outputs_that_are_all_alike_prove_nothing():
    model = Headed(lambda y: y - y.mean(0) / 2)
    calls = [{"x": torch.zeros(8, 5, WIDTH)}, rows(), rows()]
    assert_calls_match(model, CPU, calls, fallback="only the calls of body")


def clip():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.CLIPConfig(
        text_config={**sizes, "num_hidden_layers": 1, "vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**sizes, "num_hidden_layers": 5, "image_size": 8, "patch_size": 4},
        projection_dim=8,
    )
    batch = {"input_ids": torch.randint(3, 20, (8, 5)), "pixel_values": torch.randn(8, 3, 8, 8)}
    return hf.CLIPModel(config), {**batch, "return_loss": True}


def test_clip_has_its_larger_tower_cut(devices):
    model, batch = clip()
    assert_calls_match(copy.deepcopy(model), devices, [batch], fallback="calls of vision_model")
    assert_steps_match(model, devices, [batch], lambda m, b: m(**b).loss, fallback="calls of vision_model")


def test_a_language_model_with_its_loss_cache_and_hidden_states(devices):
    calls = [{**tiny.texts(rows=count), "output_hidden_states": True, "use_cache": True} for count in (8, 5)]
    assert_calls_match(tiny.llama(), devices, calls)


@torch.no_grad()
def test_decoding_on_from_a_cache(devices):
    model, ids = tiny.llama().eval(), tiny.texts(rows=8)["input_ids"]
    expected, pipe = model(ids).logits[:, -1], checked(model, devices)
    cache = versions.cache_of(pipe(ids[:, :-1], use_cache=True))
    with pytest.warns(UserWarning, match="given a cache"):
        assert_close(pipe(ids[:, -1:], **versions.with_cache(cache)).logits[:, -1], expected)
    assert cache.get_seq_length() == ids.shape[1]


@pytest.mark.parametrize("count", [4, 6])
def test_flux_needs_no_markers(accelerators, count):
    """With six rows, `txt_ids` looks as if it had them."""
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8]}
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        1, 4, num_layers=1, num_single_layers=3, joint_attention_dim=32, pooled_projection_dim=32, **sizes
    )
    call = {
        "timestep": torch.rand(count),
        "hidden_states": torch.randn(count, 16, 4),
        "encoder_hidden_states": torch.randn(count, 6, 32),
        "pooled_projections": torch.randn(count, 32),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.rand(6, 3),
    }
    assert_calls_match(model, accelerators, [call])


def test_a_teacher_that_the_loss_calls_with_the_adapter_off():
    def loss(model, batch):
        with torch.no_grad(), model.disable_adapter():
            before = model(input_ids=batch["input_ids"]).logits[:, -1, 0]
        chosen, rejected = (model(input_ids=batch["input_ids"]).logits[:, -1, 0] - before).chunk(2)
        return functional.softplus(rejected - chosen).mean()

    model = peft.get_peft_model(tiny.llama(), peft.LoraConfig(r=2, init_lora_weights=False))
    assert_steps_match(model, CPU, [tiny.texts(rows=8)], loss, fallback="only the calls of the model")
