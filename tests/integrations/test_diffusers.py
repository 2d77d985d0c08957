"""The denoisers of diffusers train, sample and load as they do on one device, and overlap."""

import copy
import gc
from contextlib import nullcontext

import diffusers
import peft
import pytest
import torch

from pipehelper import Pipeline, parallelize
from pipehelper.batch import map_tensors
from pipehelper.integrations.diffusers import load
from tests.integrations import tiny_diffusers as tiny
from tests.overlap import overlapping

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:__array__ implementation"),
    pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight"),  # Wan's own, under autocast
]
CPU = [torch.device("cpu")] * 2
FLUX = tiny.FAMILIES["flux"]


@pytest.fixture
def two(request, where):
    return CPU if where == "cpu" else request.getfixturevalue("accelerators")[:2]


def spread(model, devices):
    return parallelize(model, devices, chunks=2, timeout=60)


def adapted(model, **options):
    torch.manual_seed(1)
    model.requires_grad_(False).add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], **options))
    return model


def on(device, value):
    return map_tensors(lambda tensor: tensor.to(device), value)


def homes(model):
    return {parameter.device for parameter in model.parameters()}


def assert_close_overall(found, expected, tolerance=1e-4):
    """Each element against the largest, since guidance magnifies the rounding of the small ones."""
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def sample(pipeline, prompts, **options):
    options |= {"num_inference_steps": 2, "output_type": "latent", "return_dict": False}
    generator = torch.Generator().manual_seed(0)
    return pipeline(**on(pipeline.device, prompts), generator=generator, **options)[0].cpu()


@pytest.mark.parametrize(
    ("name", "where", "extras"),
    [
        ("flux", "cpu", ""),
        ("flux", "virtual", "late checkpoints autocast"),
        ("sd3", "virtual", ""),
        ("wan", "virtual", "late checkpoints"),
        ("sdxl", "virtual", "checkpoints"),
    ],
)
def test_an_adapter_trains(name, two, extras):
    family, mixed, changes = tiny.FAMILIES[name], "autocast" in extras, []
    start, batches = family.model(), [family.inputs(6) for _ in range(2)]
    plain = adapted(copy.deepcopy(start))
    model = adapted(spread(start, two)) if "late" in extras else spread(adapted(start), two)
    for each in (plain, model):
        each.to(two[0])
        if "checkpoints" in extras:
            each.enable_gradient_checkpointing()
        trained = {name: x for name, x in each.named_parameters() if x.requires_grad}
        before, optimizer = copy.deepcopy(trained), torch.optim.SGD(trained.values(), 10)
        with overlapping(model, backward=True) if each is model else nullcontext():
            for batch in on(two[0], batches):
                with torch.autocast(two[0].type, torch.bfloat16, enabled=mixed):
                    prediction = each(**batch, return_dict=False)[0]
                prediction.float().square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        changes.append({name: (x - before[name]).detach().cpu() for name, x in trained.items()})
    for name, expected in changes[0].items():
        assert_close_overall(changes[1][name], expected, 0.1 if mixed else 2e-3)
    assert homes(model) == set(two)


@pytest.mark.parametrize(("name", "where"), [("sd3", "cpu"), *((name, "virtual") for name in tiny.FAMILIES)])
def test_a_pipeline_samples_with_guidance(name, two):
    family = tiny.FAMILIES[name]
    # Two of the pipelines put the guided and the unguided row in one batch, so that one image overlaps.
    plain, prompts = family.model().eval(), family.prompts(1 if name in ("sd3", "sdxl") else 2)
    model = spread(copy.deepcopy(plain), two)
    expected = sample(family.pipeline(plain).to(two[0]), prompts)
    with overlapping(model):
        assert_close_overall(sample(family.pipeline(model).to(two[0]), prompts), expected)
    assert homes(model) == set(two)


def test_a_loaded_adapter_with_a_scale_overlaps(devices):
    plain, prompts = tiny.flux().eval(), FLUX.prompts(2)
    weights = peft.get_peft_model_state_dict(adapted(copy.deepcopy(plain), init_lora_weights=False))
    model = spread(copy.deepcopy(plain), devices[:2])
    stock, ours = (FLUX.pipeline(each).to(devices[0]) for each in (plain, model))
    for pipeline in (stock, ours):
        pipeline.load_lora_weights({f"transformer.{name}": tensor for name, tensor in weights.items()})
    for scale in (0.3, 0.7):
        options = {"joint_attention_kwargs": {"scale": scale}}
        with overlapping(model):
            assert_close_overall(sample(ours, prompts, **options), sample(stock, prompts, **options))
    assert homes(model) == set(devices[:2])


@pytest.mark.parametrize("line_first", [True, False])
def test_a_cache_runs_uncut_until_it_is_switched_off(accelerators, line_first):
    plain, prompts = tiny.flux().eval(), FLUX.prompts(2)
    model = copy.deepcopy(plain)
    if line_first:
        spread(model, accelerators[:2])
    for each in (plain, model):
        each.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.9))
    if not line_first:
        spread(model, accelerators[:2])
    stock, ours = (FLUX.pipeline(each).to(accelerators[0]) for each in (plain, model))
    with pytest.warns(UserWarning, match="keeps the rows of one call"):
        assert_close_overall(sample(ours, prompts), sample(stock, prompts))
    for each in (plain, model):
        each.disable_cache()
    with overlapping(model):
        assert_close_overall(sample(ours, prompts), sample(stock, prompts))


@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_the_residuals_of_a_controlnet_get_their_gradients(accelerators, name):
    family, found = tiny.FAMILIES[name], []
    plain, inputs = family.model().requires_grad_(False), family.inputs(6)
    model = parallelize(copy.deepcopy(plain), accelerators[:2], chunks=3, timeout=60)
    if name == "flux":
        residuals = {f"controlnet_{kind}block_samples": [torch.randn(6, 4, 16)] for kind in ("", "single_")}
    else:
        down = [torch.randn(6, 8, side, side) for side in (4, 4, 2, 2)]
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": down[-1] + 1}
    for each in (plain, model):
        given = map_tensors(lambda tensor: tensor.clone().requires_grad_(), on(each.device, residuals))
        with overlapping(model, backward=True) if each is model else nullcontext():
            each(**on(each.device, inputs), **given).sample.square().sum().backward()
        found.append(map_tensors(lambda tensor: tensor.grad.cpu(), given))
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "where"), [("flux", "cpu"), ("wan", "virtual")])
@torch.no_grad()
def test_a_loaded_model_is_parallelized(tmp_path, name, two):
    family = tiny.FAMILIES[name]
    plain, inputs = family.model().eval(), family.inputs(6)
    plain.save_pretrained(tmp_path / "transformer", max_shard_size="20KB")
    pipe = load(tmp_path, two, subfolder="transformer", chunks=3)
    assert type(pipe.model) is type(plain) and Pipeline.of(pipe.model) is pipe and not pipe.plan.dispatched
    with overlapping(pipe.model):
        assert_close_overall(pipe.model.to(two[0])(**inputs).sample, plain(**inputs).sample)
    assert homes(pipe.model) == set(two)


@pytest.mark.distinct_devices(4)
def test_no_device_ever_holds_more_than_its_share(tmp_path, accelerators):
    tiny.flux(num_single_layers=8, num_attention_heads=8).save_pretrained(tmp_path)
    gc.collect()
    before = [torch.accelerator.memory_allocated(device) for device in accelerators]
    for device in accelerators:
        torch.accelerator.reset_peak_memory_stats(device)
    with load(tmp_path, accelerators, dtype=torch.bfloat16) as pipe:
        assert pipe.model.dtype == torch.bfloat16
        for device, start, share in zip(accelerators, before, pipe.plan.memory, strict=True):
            assert 0 < torch.accelerator.max_memory_allocated(device) - start <= 1.2 * share.weights


def test_loading_refuses_before_it_reads_a_weight(tmp_path):
    tiny.flux().save_config(tmp_path / "transformer")
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(OSError, match='subfolder="transformer"'):
        load(tmp_path, CPU)
    with pytest.raises(ValueError, match="not device_map"):
        load(tmp_path, CPU, subfolder="transformer", device_map="auto")
    with pytest.raises(ValueError, match="fit"):
        load(tmp_path, CPU, subfolder="transformer", memory=1000)
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(ValueError, match="model_class="):
        load(tmp_path, CPU)
