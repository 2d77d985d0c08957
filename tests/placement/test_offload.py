"""Plans that stream weights from the host, and placing a model by them."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

from pipehelper import Pipeline
from pipehelper.placement import Work, make_plan, place, recut, streamed_parameters
from pipehelper.placement.apply.device_map import declare_device_map
from pipehelper.placement.solve.refusal import DoesNotFit
from tests.placement.models import Block, Language, layer_names, llama, squared, stack, where

LAYER = 2 * (64 * 64 + 64) * 4  # the bytes of a block of width 64
CPU = torch.device("cpu")


def offloaded(model, devices, layers, **options):
    """The plan for devices that each have room for the weights of so many layers."""
    return make_plan(model, devices, offload=True, **{"memory": layers * LAYER, **options})


def streamed_names(model, plan):
    names = {weight: name for name, weight in model.named_parameters()}
    return [names[weight] for own in streamed_parameters(model, plan).values() for weight in own]


def adapted(layers=12):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(stack(layers, 64), peft.LoraConfig(r=2, target_modules=["up"]))


def test_a_model_that_fits_gets_the_ordinary_plan(devices):
    model = stack(8, 64)
    assert offloaded(model, devices[:2], 100) == make_plan(model, devices[:2], memory=100 * LAYER)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_stages_go_round_the_devices_and_as_much_stays_as_fits(accelerators, count):
    plan = offloaded(stack(48, 64), accelerators[:count], 12, optimizer="none")
    assert [stage.worker for stage in plan.stages] == [index % count for index in range(len(plan.stages))]
    assert plan.recomputed == set(layer_names(plan))
    # A quarter is headroom, and two layers' room takes the uploads.
    assert len(plan.streamed) == 48 - 7 * count
    assert [need.peak for need in plan.memory] == [9 * LAYER] * count
    assert plan.host_memory.peak == len(plan.streamed) * LAYER
    assert all(len(plan.streamed.intersection(stage.layers)) == 1 for stage in plan.stages)
    rounds = [set(plan.balance[start : start + count]) for start in range(0, len(plan.stages), count)]
    assert all(len(sizes) == 1 for sizes in rounds) and max(plan.balance) == 2


def test_a_larger_device_keeps_more(accelerators):
    plan = offloaded(stack(24, 64), accelerators[:2], 0, memory=[20 * LAYER, 8 * LAYER], optimizer="none")
    assert {stage.worker for stage in plan.stages if plan.streamed.intersection(stage.layers)} == {1}


def test_it_streams_for_adam_although_the_weights_alone_would_fit(accelerators):
    plan = offloaded(stack(12, 64), accelerators[:1], 20)
    assert plan.optimizer == "adam" and len(plan.streamed) == 10
    assert plan.host_memory.optimizer == 20 * LAYER


def test_recompute_is_tried_before_streaming(accelerators):
    model, options = stack(8, 64), {"example": torch.randn(1024, 64), "compute_loss": squared, "chunks": 1}
    lean = make_plan(model, accelerators[:1], recompute=True, **options)
    plan = offloaded(model, accelerators[:1], 0, memory=lean.memory[0].peak, **options)
    assert not plan.streamed and plan.recomputed == lean.recomputed


def test_a_balance_is_laid_round_the_ring(accelerators):
    plan = offloaded(stack(24, 64), accelerators[:2], 11, balance=[3] * 8, optimizer="none")
    assert plan.balance == (3,) * 8 and all(need.peak <= 0.75 * 11 * LAYER for need in plan.memory)
    assert len(plan.streamed) == 16


def test_outer_modules_buffers_and_shared_weights_stay_resident(accelerators):
    model = Language(layers=12, width=64, tied=True)
    model.blocks[1].up.weight = model.blocks[2].up.weight
    model.blocks[5] = model.blocks[4]
    model.blocks[7].register_buffer("count", torch.zeros(3))
    plan = offloaded(model, accelerators[:1], 4, optimizer="none")
    place(model, plan)
    assert plan.streamed == {f"blocks.{index}" for index in range(12)} - {"blocks.4", "blocks.5"}
    on_host = {name for name, device in where(model).items() if device == CPU}
    assert on_host == set(streamed_names(model, plan))
    assert not on_host & {"blocks.1.up.weight", "blocks.2.up.weight", "blocks.7.count", "embed.weight"}
    assert "blocks.1.up.bias" in on_host and model.head.weight is model.embed.weight


def test_adapters_stay_resident_unless_they_do_not_fit(accelerators):
    model = adapted(24)
    assert not any("lora" in name for name in streamed_names(model, offloaded(model, accelerators[:1], 10)))
    assert any("lora" in name for name in streamed_names(model, offloaded(model, accelerators[:1], 4)))


def test_the_streamed_parameters_outlast_copying_and_freezing(accelerators):
    model = adapted()
    plan = offloaded(model, accelerators[:2], 6)
    names = streamed_names(model, plan)
    place(model, plan)
    assert names and names == streamed_names(model, plan) == streamed_names(copy.deepcopy(model), plan)
    assert names == streamed_names(*pickle.loads(pickle.dumps((model, plan))))
    assert names == streamed_names(model.requires_grad_(True), plan)


def test_an_adapter_that_is_added_on_the_host_is_streamed_too(accelerators):
    peft = pytest.importorskip("peft")
    model = stack(12, 64)
    place(model, plan := offloaded(model, accelerators[:1], 6, optimizer="none"))
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["up"]), model)
    assert set(streamed_names(model, plan)) == {name for name, at in where(model).items() if at == CPU}


def test_a_plan_that_streams_is_not_cut_again(accelerators):
    plan = offloaded(model := stack(12, 64), accelerators[:2], 4, optimizer="none")
    assert recut(model, plan, Work({"0": 1e9, "1": 1e9}, False))[1] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "yes"}, "offload must be True or False"),
        ({"schedule": "1f1b"}, "Leave out schedule='1f1b'"),
        ({"in_flight": 1}, "Leave out in_flight"),
        ({"offload": False}, r"would help: offload=True, which streams layers from the host;"),
        ({"offload": False, "schedule": "zb-v"}, "offload=True and the default schedule"),
        ({"memory": LAYER}, r"would be streamed: .* needs .* two stages, .* such as head \(2.0 KiB\)"),
        ({"devices": ["cpu", "cpu"]}, "Nothing can be streamed, since the memory of CPU workers"),
    ],
)
def test_refusals_name_the_cause_and_the_remedy(accelerators, options, message):
    options = {"devices": accelerators[:2], "offload": True, "memory": 4 * LAYER, **options}
    with pytest.raises(ValueError, match=message):
        make_plan(Language(layers=16, width=64), **options)


def test_too_little_host_memory_is_refused_with_the_numbers(accelerators):
    device, model = accelerators[0], stack(12, 64)
    with pytest.raises(ValueError, match=r"the host needs 33.\d MiB \(weights 3.* and has 1.0 MiB"):
        offloaded(model, [device], 0, memory={device: 8 * LAYER, "cpu": "1MiB"}, optimizer="adam")
    with pytest.raises(ValueError, match=r"offload=True, .* given 3\d\d.\d KiB of host memory"):
        make_plan(model, [device], memory={device: 4 * LAYER, "cpu": "1KiB"})


def test_a_meta_model_gets_the_weights_that_it_would_get_unstreamed(accelerators):
    models = []
    for layers in (4, 100):
        with torch.device("meta"):
            models.append(model := Language(layers=12, width=64, tied=True))
        torch.manual_seed(0)
        place(model, offloaded(model, accelerators[:2], layers, optimizer="none"))
    assert CPU in where(models[0]).values()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0, check_device=False)


def test_a_model_leaves_an_accelerator_and_a_failure_brings_it_back(accelerators, virtual):
    model = stack(12, 64).to(accelerators[0])
    weights, values = list(model.parameters()), copy.deepcopy(model).cpu().state_dict()
    plan = offloaded(model, accelerators[:2], 6, optimizer="none")
    with virtual.fail_allocation(1, after=1), pytest.raises(torch.OutOfMemoryError):
        place(model, plan)
    assert set(where(model).values()) == {accelerators[0]}
    place(model, plan)
    assert all(weight.device == CPU for own in streamed_parameters(model, plan).values() for weight in own)
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [1, 2])
def test_the_gradients_are_the_plain_models(accelerators, count):
    model, batch = stack(8, 64), torch.randn(8, 64)
    squared(plain := copy.deepcopy(model), batch).backward()
    with Pipeline(model, accelerators[:count], chunks=2, memory=8 * LAYER, offload=True) as pipe:
        pipe.forward_backward(batch, squared)
    assert pipe.plan.streamed
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def test_hugging_face_leaves_the_model_alone_and_saves_it(accelerators, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = llama(num_hidden_layers=6)
    values = copy.deepcopy(model.state_dict())
    place(model, plan := offloaded(model, accelerators[:1], 6, optimizer="none"))
    declare_device_map(model, plan)
    assert {name for name, home in plan.device_map.items() if home == "cpu"} == plan.streamed != set()
    assert "cpu" not in model.hf_device_map.values()
    assert accelerate.Accelerator.verify_device_map(None, model)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), values, rtol=0, atol=0)


def test_a_printed_plan_says_what_streams_and_what_it_costs(accelerators):
    text = " ".join(str(offloaded(stack(48, 64), accelerators[:1], 12, optimizer="none")).split())
    assert "48 layers in 41 stages on 1 device, breadth first, 41 streamed" in text
    assert "100% 41 41 7" in text and "host 1.3 MiB" in text and "25% of each device is left" in text
    # One layer's work must hide four bytes for each weight: 4 * 165e12 / (2 * 25e9) tokens.
    assert "a step needs 13,000 tokens to hide the link" in text


def test_random_models_get_whole_plans_within_their_limits(accelerators):
    for seed in range(12):
        draw = random.Random(seed)
        with torch.device("meta"):
            layers = [Block(64, draw.choice([8, 64, 64, 200])) for _ in range(draw.randint(2, 30))]
        model = nn.Sequential(*(nn.Tanh() if draw.random() < 0.1 else layer for layer in layers), layers[0])
        devices = [draw.choice([*accelerators, *accelerators, CPU]) for _ in range(draw.randint(1, 4))]
        memory, speeds = ([draw.randint(*span) for _ in devices] for span in ((3, 12), (1, 3)))
        try:
            plan = offloaded(model, devices, 0, memory=[n * LAYER for n in memory], speeds=speeds)
        except DoesNotFit as error:
            plan = error.plan
        else:
            assert all(need.peak <= limit for need, limit in zip(plan.memory, plan.limits, strict=True))
        assert layer_names(plan) == [str(index) for index in range(len(model))] and str(plan)
        assert not any(plan.streamed & set(stage.layers) for stage in plan.stages if stage.device == CPU)
        weights = [weight for own in streamed_parameters(model, plan).values() for weight in own]
        assert plan.host_memory.weights == sum(weight.nbytes for weight in weights)
