"""PipelineHelper.make_parallel."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from pipehelper.helper import PipelineHelper
from tests.support import assert_same_gradients, mlp, pairs, squared_error


def layer(size):
    return nn.Linear(size, 1, bias=False)


def layers(*sizes):
    return nn.ModuleList(map(layer, sizes))


def where(modules, devices):
    """Each module's device by number, once its tag and its tensors are seen to agree."""
    for module in modules:
        assert {str(tensor.device) for tensor in module.state_dict().values()} <= {module._mp_gpu}
    return [devices.index(torch.device(module._mp_gpu)) for module in modules]


@pytest.fixture
def four(accelerators):
    if len(set(accelerators)) < 4:
        pytest.skip("needs four different devices")
    return accelerators


def test_every_accelerator_is_used_by_default(accelerators):
    helper = PipelineHelper()
    assert helper.devices == [f"{accelerators[0].type}:{i}" for i in range(torch.accelerator.device_count())]
    assert helper.num_devices == len(helper.devices)


def test_the_model_is_changed_in_place_and_the_rest_goes_to_the_first_device(four):
    model = nn.ModuleDict({"embedding": layer(10), "body": nn.ModuleDict({"layers": layers(*[100] * 8)})})
    model.body.register_buffer("scale", torch.ones(1))
    model.body.bias = nn.Parameter(torch.ones(1))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert PipelineHelper(four[::-1]).make_parallel(model) is model
    assert model.body.layers.is_model_parallel is True
    assert where(model.body.layers, four) == [3, 3, 2, 2, 1, 1, 0, 0]
    assert {model.embedding.weight.device, model.body.scale.device, model.body.bias.device} == {four[3]}
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state, check_device=False)


def test_loads_carry_over_between_lists_and_calls(four):
    helper = PipelineHelper(four[:2])
    model = helper.make_parallel(nn.ModuleDict({"a": layers(10, 300), "b": layers(100, 100, 100)}))
    assert where(model.a, four) + where(model.b, four) == [0, 1, 0, 0, 0]
    helper.make_parallel(layer(400))
    assert where(helper.make_parallel(layers(100, 100, 100, 100)), four) == [0, 1, 1, 1]


def test_few_layers_and_layers_without_weights_are_spread(four):
    assert len(set(where(PipelineHelper(four).make_parallel(layers(5, 5)), four))) == 2
    free = PipelineHelper(four).make_parallel(nn.ModuleList(nn.ReLU() for _ in range(8)))
    assert where(free, four) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert PipelineHelper(four).make_parallel(layers()).is_model_parallel


def test_an_exempt_list_is_not_spread(four):
    model = nn.ModuleDict({"heads": layers(9, 9, 9), "layers": layers(9, 9)})
    model.heads.model_parallel_exempt = True
    model.heads[2].to(four[2])
    PipelineHelper(four).make_parallel(model)
    assert not hasattr(model.heads, "is_model_parallel") and not hasattr(model.heads[0], "_mp_gpu")
    assert [head.weight.device for head in model.heads] == [four[0], four[0], four[2]]


def test_an_exempt_list_of_layers_placed_by_hand_stays(four):
    heads = nn.ModuleList(layer(9).to(device) for device in four[::-1])
    heads.model_parallel_exempt = True
    assert [head.weight.device for head in PipelineHelper(four).make_parallel(heads)] == four[::-1]


def test_layers_that_share_a_weight_share_a_device(four):
    model = nn.ModuleDict({"layers": layers(*[100] * 6), "head": layer(100)})
    model.layers[5].weight = model.head.weight
    model.layers[3].weight = model.layers[1].weight
    placed = where(PipelineHelper(four).make_parallel(model).layers, four)
    assert placed[5] == 0 and placed[3] == placed[1] and len(set(placed)) == 4
    assert model.layers[5].weight is model.head.weight


def test_a_shared_buffer_is_copied_but_a_shared_layer_is_reported(four):
    model, mask = layers(9, 9, 9, 9), torch.ones(2)
    for module in model:
        module.register_buffer("mask", mask)
    assert where(PipelineHelper(four).make_parallel(model), four) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="stay on one device"):
        assert where(PipelineHelper(four).make_parallel(nn.ModuleList([layer(9)] * 4)), four) == [0] * 4


def test_a_move_that_fails_leaves_the_model_as_it_was(virtual, four):
    model, helper = layers(*[1000] * 4), PipelineHelper(four)
    virtual.set_capacity(2, 1)
    with pytest.raises(torch.OutOfMemoryError):
        helper.make_parallel(model)
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
    assert not hasattr(model, "is_model_parallel") and not hasattr(model[0], "_mp_gpu")
    virtual.set_capacity(2, 0)
    assert where(helper.make_parallel(model), four) == [0, 1, 2, 3]


def test_unfit_arguments():
    with pytest.raises(ValueError, match="devices is empty"):
        PipelineHelper([])
    with pytest.raises(TypeError, match="not a list"):
        PipelineHelper(["cpu"]).make_parallel([layer(1)])
    with pytest.raises(ValueError, match="meta device"):
        PipelineHelper(["cpu"]).make_parallel(layers(1).to("meta"))


def test_bug_10_frozen_weights_count(four):
    model = layers(*[100] * 8).requires_grad_(False)
    assert where(PipelineHelper(four).make_parallel(model), four) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    "sizes", [(10, 10, 10, 1000, 1000, 1000), (1000, 10, 10, 10, 10, 1000), (7, 90, 3, 40, 41, 5, 60)]
)
@pytest.mark.parametrize("count", [2, 3])
def test_bug_11_unequal_layers_get_the_best_cut(four, sizes, count):
    placed = where(PipelineHelper(four[:count]).make_parallel(layers(*sizes)), four)
    fullest = max(sum(size for size, at in zip(sizes, placed, strict=True) if at == i) for i in range(count))
    best = min(
        max(sum(sizes[start:stop]) for start, stop in itertools.pairwise((0, *cuts, len(sizes))))
        for cuts in itertools.combinations(range(1, len(sizes)), count - 1)
    )
    assert placed == sorted(placed) and fullest == best


def test_bug_12_inner_lists_are_tagged_with_where_they_are(four):
    model = PipelineHelper(four).make_parallel(nn.ModuleList(nn.Sequential(layers(9, 9)) for _ in range(4)))
    assert where(model, four) == [0, 1, 2, 3]
    assert [where(block[0], four) for block in model] == [[i, i] for i in range(4)]
    assert all(block[0].is_model_parallel for block in model)


def test_a_sequential_is_spread_and_stays_callable(accelerators):
    model, batch = mlp(), pairs()
    reference, helper = copy.deepcopy(model), PipelineHelper(accelerators)
    helper.make_parallel(model)
    assert [layer[0].weight.device for layer in model[::2]] == accelerators
    assert [item.layer_nos for item in helper.schedule_work_items(model, [0])][-1] == [6, 7]
    squared_error(reference, batch).backward()
    for each in (pickle.loads(pickle.dumps(model)), model, copy.deepcopy(model).cpu()):
        each.zero_grad()
        squared_error(each, batch).backward()
        assert_same_gradients(each, reference)


def test_a_sequential_inside_a_model_is_left_whole_with_a_warning(accelerators):
    with pytest.warns(UserWarning, match="spreads nothing"):
        model = PipelineHelper(accelerators).make_parallel(nn.ModuleDict({"body": mlp()}))
    assert {parameter.device for parameter in model.parameters()} == {accelerators[0]}
