import copy

import pytest
import torch
from torch import nn

from pipehelper.placement import make_plan, place
from tests.placement.models import Language, gpt2, llama, stack, t5, tokens, where


def on_host(model):
    return {name: tensor.cpu() for name, tensor in [*model.state_dict().items(), *model.named_buffers()]}


def trained():
    model = Language(tied=True)
    model(torch.arange(8)).square().sum().backward()
    return model


def test_objects_ties_gradients_and_keys_survive(accelerators):
    model = trained()
    before, parameters = copy.deepcopy(on_host(model)), list(model.parameters())
    gradients = [parameter.grad.clone() for parameter in parameters]
    place(model, make_plan(model, accelerators))
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight
    homes = where(model)
    assert [homes[f"blocks.{index}.up.bias"] for index in range(4)] == accelerators
    assert homes["offset"] == homes["head.weight"] == accelerators[0]
    assert homes["scale"] == homes["norm.bias"] == accelerators[3]
    torch.testing.assert_close(on_host(model), before, rtol=0, atol=0)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        assert parameter.grad.device == parameter.device and torch.equal(parameter.grad.cpu(), gradient)


@pytest.mark.parametrize("placed_before", [False, True])
@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.distinct_devices(2)
def test_a_move_that_fails_is_rolled_back(accelerators, placed_before, failure):
    model = trained()
    if placed_before:
        place(model, make_plan(model, accelerators[::-1]))
    homes, values, moves = where(model), copy.deepcopy(on_host(model)), []

    def move(tensor, device):
        if len(moves) == 15:
            raise failure
        moves.append(device)
        return tensor.to(device)

    with pytest.raises(failure):
        place(model, make_plan(model, accelerators), move)
    assert where(model) == homes
    assert all(parameter.grad.device == parameter.device for parameter in model.parameters())
    torch.testing.assert_close(on_host(model), values, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["cpu", "meta"])
def test_running_out_of_memory_leaves_nothing_behind(accelerators, virtual, source):
    with torch.device(source):
        model = stack(4, width=64)
    plan, homes = make_plan(model, accelerators), where(model)
    used = [torch.accelerator.memory_allocated(device) for device in accelerators]
    virtual.set_capacity(3, used[3] + 20_000)
    with pytest.raises(torch.OutOfMemoryError):
        place(model, plan)
    assert where(model) == homes
    assert [torch.accelerator.memory_allocated(device) for device in accelerators] == used


def test_leaving_a_device_frees_it_as_it_goes(accelerators, virtual):
    model = stack(4, width=64).to(accelerators[0])
    held = []

    def move(tensor, device):
        held.append(torch.accelerator.memory_allocated(0))
        return tensor.to(device)

    place(model, make_plan(model, accelerators), move)
    assert held == sorted(set(held), reverse=True) and len(held) == 12


def materialised(build, devices, seed=0):
    with torch.device("meta"):
        model = build()
    parameters = list(model.parameters())
    torch.manual_seed(seed)
    place(model, make_plan(model, devices))
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    return model


def transformer():
    return nn.Transformer(8, 2, 2, 2, 16, batch_first=True)


@pytest.mark.parametrize("build", [llama, gpt2, t5, transformer, lambda: Language(tied=True)])
def test_initial_weights_follow_the_seed_and_not_the_split(accelerators, build):
    reference = on_host(materialised(build, ["cpu"]))
    model = materialised(build, accelerators)
    assert set(where(model).values()) == set(accelerators)
    torch.testing.assert_close(on_host(model), reference, rtol=0, atol=0)
    other = on_host(materialised(build, ["cpu"], seed=1))
    assert not all(torch.equal(other[name], value) for name, value in reference.items())


@pytest.mark.parametrize("build", [llama, gpt2, t5])
def test_a_materialised_model_is_distributed_like_a_built_one(build):
    model, built = materialised(build, ["cpu"] * 2), build()
    assert len(list(model.parameters())) == len(list(built.parameters()))
    torch.testing.assert_close(dict(model.named_buffers()), dict(built.named_buffers()))
    for (name, ours), theirs in zip(model.named_parameters(), built.parameters(), strict=True):
        assert ours.requires_grad and ours.std().item() == pytest.approx(theirs.std().item(), rel=0.4), name
    assert model(**tokens()).loss.isfinite()


def test_a_plain_model_gets_the_weights_that_building_it_would():
    def build():
        return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.LSTM(4, 4), nn.Embedding(4, 4, 1))

    model = materialised(build, ["cpu"] * 2)
    torch.manual_seed(0)
    torch.testing.assert_close(model.state_dict(), build().state_dict(), rtol=0, atol=0)


def test_a_tied_head_does_not_draw_the_embedding_again():
    def build():
        model = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 256))
        model[1].weight = model[0].weight
        return model

    assert materialised(build, ["cpu"] * 2)[0].weight.std().item() == pytest.approx(1, rel=0.1)


def test_an_initialiser_without_arguments_runs_after_those_of_the_children():
    class Zeroed(nn.Sequential):
        def _init_weights(self):
            nn.init.zeros_(self[1].down.weight)

    model = materialised(lambda: Zeroed(*stack(2)), ["cpu"] * 2)
    assert model[0].down.weight.any() and not model[1].down.weight.any()


def test_buffers_with_values_are_kept():
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = Language()
    model.offset += 1
    place(model, make_plan(model, ["cpu"] * 2))
    assert model.offset.eq(2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_what_nothing_initialises_is_refused(accelerators, dtype):
    with torch.device("meta"):
        model = stack(4)
        model[2].register_buffer("mask", torch.ones(3, dtype=dtype))
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"2\.mask.*Give Block a reset_parameters"):
        place(model, make_plan(model, accelerators))
    assert all(parameter.is_meta and parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_half_loaded_model_is_refused():
    model = stack(4)
    model[1].to("meta")
    with pytest.raises(ValueError, match=r"1\.up\.weight is on the meta device, but 0\.up\.weight"):
        place(model, make_plan(model, ["cpu"] * 2))
