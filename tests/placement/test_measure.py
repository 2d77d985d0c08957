import copy
from types import MethodType

import pytest
import torch
import transformers
from torch import nn

from pipehelper.placement import is_measuring, make_plan
from pipehelper.placement.cost import meter
from tests import versions
from tests.placement.models import Block, llama, squared, stack, tokens, where

TWO = ["cpu"] * 2


def test_measuring_leaves_the_model_the_example_and_the_generators_alone(devices):
    model = nn.Sequential(nn.ReLU(inplace=True), Block(), nn.BatchNorm1d(8), nn.Dropout(), Block()).eval()
    example = torch.randn(64, 8)
    before = copy.deepcopy((model.state_dict(), example, torch.get_rng_state()))
    homes, seen = where(model), []

    def compute_loss(model, chunk):
        seen.append(is_measuring())
        return model(chunk + torch.rand_like(chunk)).sum(), "extras"

    assert make_plan(model, devices, example=example, compute_loss=compute_loss).measured
    assert seen == [True] and not is_measuring()
    torch.testing.assert_close((model.state_dict(), example, torch.get_rng_state()), before, rtol=0, atol=0)
    assert where(model) == homes and not model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


def test_work_and_bytes_are_those_of_the_arithmetic():
    with torch.device("meta"):  # 16 GiB a layer
        model = nn.Sequential(*(nn.Linear(2**16, 2**16, bias=False) for _ in range(4)))
    example = torch.zeros(4, 2**16)
    plan = make_plan(model, TWO, example=example, chunks=1, balance=[2, 2], schedule="1f1b")
    product = 2 * 4 * 2**32
    assert plan.costs.forward == plan.costs.weight == (2 * product, 2 * product)
    # The example needs no gradient.
    assert plan.costs.input == pytest.approx((product, 2 * product), rel=1e-3)
    assert plan.memory[1].weights == 2 * 2**34


def test_work_that_has_no_weights_is_seen():
    class Busy(Block):
        def forward(self, x):
            return super().forward(x @ (x.T @ x) @ (x.T @ x) @ (x.T @ x) @ (x.T @ x))

    model = nn.Sequential(Block(), Busy(), *stack(4))
    assert make_plan(model, TWO).balance == (3, 3)
    assert make_plan(model, TWO, example=torch.ones(64, 8), chunks=2).balance == (2, 4)


def test_the_loss_weighs_on_the_last_stage():
    def heavy(model, chunk):
        output = model(chunk)
        return (output @ output.T).logsumexp(1).mean()

    options = dict(example=torch.ones(512, 8), chunks=2)
    assert make_plan(stack(8), TWO, compute_loss=squared, **options).balance == (4, 4)
    assert make_plan(stack(8), TWO, compute_loss=heavy, **options).balance == (7, 1)


def test_inference_keeps_no_activations():
    options = dict(example=torch.ones(4096, 8), compute_loss=squared, chunks=4, schedule="gpipe")
    training, inference = (make_plan(stack(8), TWO, optimizer=name, **options) for name in ("sgd", "none"))
    assert 0 < inference.memory[0].peak < training.memory[0].peak / 5


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_mixture_of_experts_is_measured(experts):
    sizes = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_local_experts=4, vocab_size=64
    )
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, experts_implementation=experts
    )
    assert make_plan(transformers.MixtralForCausalLM(config), TWO, example=tokens()).measured


def test_the_models_own_checkpointing_is_counted():
    model, options = (
        llama(num_hidden_layers=4),
        dict(example=tokens(8, 64), chunks=8, schedule="gpipe", optimizer="sgd"),
    )
    plain = make_plan(model, TWO, **options)
    versions.enable_checkpointing(model)
    assert make_plan(model, TWO, **options).memory[0].activations < plain.memory[0].activations / 3


def test_a_mask_from_the_example_may_select_rows():
    def selected(model, chunk):
        return model(chunk)[chunk[:, 0] > 0].sum()

    assert make_plan(stack(2), TWO, example=torch.randn(8, 8), compute_loss=selected).measured


def test_a_model_that_needs_values_falls_back_on_the_guess():
    class Picky(Block):
        def forward(self, x):
            return (y := super().forward(x))[y.sum(1) > 0]

    model = nn.Sequential(Picky(), *stack(3))
    with pytest.warns(UserWarning, match="could not be measured.*counts no activations"):
        plan = make_plan(model, TWO, example=torch.ones(4, 8))
    assert not plan.measured and plan.balance == (2, 2)


def test_a_kernel_is_never_given_the_null_pointer_of_a_fake_tensor():
    model, addresses = stack(2), []
    model[1].register_forward_pre_hook(lambda _, args: addresses.append(args[0].data_ptr()))
    with pytest.warns(UserWarning, match="could not be measured.*data pointer"):
        assert not make_plan(model, TWO, example=torch.randn(4, 8)).measured
    assert not addresses


def test_kernels_from_the_hub_are_left_out_of_the_measurement_and_stay_on_the_model():
    def kernel(self, x, *rest):
        return x.data_ptr()

    model = llama().eval()
    expected = make_plan(model, TWO, example=tokens())
    hidden = [one for module in model.modules() for one in vars(module).get("_kernel_funcs", {}).values()]
    swapped = [one for one in (*model.modules(), *hidden) if hasattr(type(one), "kernel_layer_name")]
    if not swapped:
        pytest.skip("needs the kernels package")
    for module in swapped:
        module.forward = MethodType(kernel, module)
    model._use_kernels = True
    assert make_plan(model, TWO, example=tokens()).costs == expected.costs
    assert model.use_kernels and all(module.forward.__func__ is kernel for module in swapped)


@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_grouped_queries_are_counted_without_pytorchs_formulas(monkeypatch, backend):
    monkeypatch.setattr(meter, "flop_formula", None)
    query, key = torch.empty(2, 8, 5, 16), torch.empty(2, 2, 7, 16)
    name, product = f"_scaled_dot_product_{backend}_attention", 2 * (2 * 8 * 5 * 7 * 16)
    forward, backward = (getattr(torch.ops.aten, name + way).default for way in ("", "_backward"))
    assert meter._flops(forward, (query, key, key), {}, None) == 2 * product
    assert meter._flops(backward, (query, query, key, key), {}, None) == 5 * product
