import copy

import pytest
import torch
import transformers
from torch import nn

from pipehelper.placement import is_measuring, make_plan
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
