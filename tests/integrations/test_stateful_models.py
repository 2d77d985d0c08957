"""Real models that keep state on their modules: Qwen2.5-VL, bitsandbytes' layers and diffusers' caches."""

import copy

import pytest
import torch
from torch import nn

from pipehelper import Chunks, Whole
from tests.support import assert_same_gradients
from tests.training.stateful import assert_steps_like_a_loop, meeting, warns_once
from tests.training.tools import assert_close, pipeline

IMAGE, START = 40, 41


def qwen():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**sizes, **heads, **tokens, "num_hidden_layers": 4, "rope_parameters": rope},
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2},
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def with_an_image(height):
    """One row, whose image has `height` by two tokens."""
    ids = torch.randint(3, IMAGE, (1, 14))
    ids[0, 1], ids[0, 2 : 2 + 2 * height] = START, IMAGE
    return {
        "input_ids": ids,
        "labels": ids,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.randn(8 * height, 24),
        "image_grid_thw": torch.tensor([[1, 2 * height, 4]]),
    }


def test_qwen_vl_overlaps_and_keeps_the_whole_batchs_rope_deltas(devices):
    model = qwen().train()
    reference, layers = copy.deepcopy(model), model.model.language_model.layers
    pipe = pipeline(model, devices[:2], layers=layers, balance=[2, 2])
    overlapping = meeting(layers[0].mlp, layers[2].mlp)

    def step(heights):
        chunks = list(map(with_an_image, heights))
        whole = {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}
        reference(**whole).loss.backward()
        pipe.forward_backward(Chunks(chunks))
        assert_same_gradients(model, reference)
        assert_close(model.model.rope_deltas, reference.model.rope_deltas)

    step((1, 2, 3, 4))
    with overlapping():
        step((4, 1, 3, 2))
    assert not pipe.fallbacks


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("recompute", [False, True])
def test_int8_layers_with_outliers_overlap(recompute):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def build():
        torch.manual_seed(0)
        options = {"bias": False, "has_fp16_weights": False, "threshold": 1.0}
        layers = ((nn.Linear(16, 16), bitsandbytes.nn.Linear8bitLt(16, 16, **options)) for _ in range(4))
        return nn.Sequential(*(nn.Sequential(*layer) for layer in layers)).to("cpu")

    model, reference, batch = build(), build(), tuple(torch.randn(2, 8, 16) * 2)
    overlapping = meeting(model[0][0], model[2][0])
    pipe = pipeline(model, ["cpu", "cpu"], balance=[2, 2], recompute=recompute)
    assert_steps_like_a_loop(pipe, reference, batch=batch, steps=1)
    with overlapping():
        assert_steps_like_a_loop(pipe, reference, batch=batch, steps=1)
    assert not pipe.fallbacks


@pytest.mark.parametrize("cache", ["pyramid attention broadcast", "first block", "faster"])
@torch.no_grad()
def test_a_diffusers_cache_runs_uncut(devices, cache):
    diffusers = pytest.importorskip("diffusers")
    times = [990, 900, 500, 400, 300]
    every_other = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: times[0]}

    def build():
        torch.manual_seed(0)
        model = diffusers.FluxTransformer2DModel(
            in_channels=4,
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=[4, 4, 8],
        )
        if cache == "first block":
            model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
        elif cache == "faster":
            options = {"attention_weight_callback": lambda _: 0.5, "is_guidance_distilled": True}
            model.enable_cache(diffusers.FasterCacheConfig(**every_other, **options, tensor_format="BCHW"))
        else:
            model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(**every_other))
        return model.eval()

    model, reference = build(), build()
    pipe = pipeline(model, devices[:2])
    places = {"img_ids": torch.zeros(16, 3), "txt_ids": torch.zeros(6, 3)}
    with warns_once("run uncut"):
        while times:
            rows = {
                "hidden_states": torch.randn(4, 16, 4),
                "encoder_hidden_states": torch.randn(4, 6, 32),
                "pooled_projections": torch.randn(4, 32),
                "timestep": torch.rand(4),
            }
            with model.cache_context("cond"), reference.cache_context("cond"):
                found = pipe(**rows, **{name: Whole(x) for name, x in places.items()})
                assert_close(found.sample, reference(**rows, **places).sample)
            del times[0]
