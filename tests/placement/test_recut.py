"""The balance, judged by the work that a real batch shows."""

import copy
import pickle
import re
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pipehelper import Pipeline
from pipehelper.placement import make_plan
from pipehelper.runtime.layers.device_mode import operands_of
from pipehelper.runtime.probe.operations import multiplications
from tests.support import assert_same_gradients, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WIDTH, GUESSED, BEST = 128, (4, 4), (2, 6)


class Funnel(nn.Module):
    """Its last four layers see an eighth of the tokens, which their weights do not show."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x[:, ::8] if index == 4 else x).tanh()
        return x


def loss(model, x):
    return model(x).square().mean()


@pytest.fixture
def x():
    return torch.randn(4, 128, WIDTH)


def test_the_plan_says_when_work_is_a_guess(x):
    assert "Work is a guess" in str(make_plan(Funnel(), ["cpu"] * 2))
    assert "guess" not in str(make_plan(Funnel(), ["cpu"] * 2, example=x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_checked_call_without_gradients_cuts_again(devices, x, mode):
    model = Funnel()
    reference, parameters = copy.deepcopy(model), list(model.parameters())
    pipe = Pipeline(model, devices[:2], chunks=2, check=True)
    assert pipe.plan.balance == GUESSED
    with mode():
        for call in (pipe, pipe, model, lambda x: pickle.loads(pickle.dumps(model))(x)):
            torch.testing.assert_close(call(x), reference(x))
    assert pipe.plan.balance == BEST and "counted on the first batch" in str(pipe.plan)
    assert [layer.weight.device for layer in model.layers] == [devices[0]] * 2 + [devices[1]] * 6
    assert all(one is other for one, other in zip(parameters, model.parameters(), strict=True))
    pipe.forward_backward(x, loss)
    loss(reference, x).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("options", [{"schedule": "zb-v"}, {"schedule": "interleaved"}, {"recompute": 2}])
def test_a_tied_model_that_was_cut_again_trains(accelerators, x, options):
    model = Funnel()
    model.layers[7].weight = model.layers[3].weight
    model.layers.extend(nn.Linear(WIDTH, WIDTH) for _ in range(8))
    reference, pipe = copy.deepcopy(model), Pipeline(model, accelerators[:2], chunks=2, check=True, **options)
    with torch.no_grad():
        pipe(x)
    assert "counted on the first batch" in str(pipe.plan)
    pipe.forward_backward(x, loss)
    loss(reference, x).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("check", [False, True])
def test_a_model_that_trains_stays_and_is_told_the_balance_once(accelerators, x, check):
    pipe = Pipeline(Funnel(), accelerators[:2], chunks=2, check=check)
    with pytest.warns(UserWarning, match=r"has 89% of the work.*balance=\[2, 6\].*38% less"):
        pipe.forward_backward(x, loss)
    pipe.forward_backward(x, loss)
    assert pipe.plan.balance == GUESSED and len(pipe.fallbacks) == 1
    Pipeline(Funnel(), accelerators[:2], chunks=2, balance=BEST).forward_backward(x, loss)


@pytest.mark.parametrize(("schedule", "casts"), [("zb-h1", False), ("1f1b", True)])
def test_linear_layers_that_take_a_shortcut_are_counted(x, schedule, casts):
    pipe = Pipeline(Funnel(), ["cpu"] * 2, chunks=2, schedule=schedule)
    with torch.autocast("cpu", enabled=casts), pytest.warns(UserWarning, match="89% of the work"):
        pipe.forward_backward(x, loss)


OBSTACLES = {
    "optimizer": lambda pipe, x: torch.optim.Adagrad(pipe.model.parameters()),
    "graph": lambda pipe, x: pipe.model(x),
    "gradients": lambda pipe, x: loss(pipe.model, x).backward(),
    "earlier call": lambda pipe, x: pipe(x[:1]).detach(),
}


@pytest.mark.parametrize("obstacle", [*OBSTACLES, "unchecked", "balance"])
def test_layers_stay_where_something_may_rely_on_their_place(accelerators, x, obstacle):
    balance = GUESSED if obstacle == "balance" else None
    pipe = Pipeline(Funnel(), accelerators[:2], chunks=2, check=obstacle != "unchecked", balance=balance)
    _kept = OBSTACLES[obstacle](pipe, x) if obstacle in OBSTACLES else None
    with torch.no_grad(), pytest.warns(UserWarning, match="balance="):
        pipe(x)
    assert pipe.plan.balance == GUESSED and pipe.model.layers[3].weight.device == accelerators[0]


@torch.no_grad()
def test_a_cut_that_does_not_fit_is_neither_made_nor_advised(x):
    room = 4.5 * (WIDTH + 1) * WIDTH * 4
    pipe = Pipeline(Funnel(), ["cpu"] * 2, chunks=2, check=True, memory=room, optimizer="none")
    with pytest.warns(UserWarning, match="no cut that fits"):
        pipe(x)
    assert pipe.plan.balance == GUESSED


def test_a_call_that_uses_one_stage_is_named(x):
    pipe = Pipeline(mlp(4, 2 * WIDTH), ["cpu"] * 2, chunks=2, schedule="1f1b")
    with pytest.warns(UserWarning, match="100% of the work.*does not use 2"):
        pipe.forward_backward(x.repeat(1, 1, 2), lambda model, x: model[1](model[0](x)).mean())


def test_a_layer_with_nearly_all_the_weights_is_named():
    pipe = Pipeline(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)), ["cpu"] * 2, chunks=2)
    with pytest.warns(UserWarning, match="98% of the work.*layers="):
        pipe(torch.randn(4, 64))


@pytest.mark.parametrize(
    ("slowdown", "seconds", "expected"), [(3, 10, BEST), (1.1, 10, GUESSED), (3, 1e-9, GUESSED)]
)
@pytest.mark.parametrize("trains", [False, True])
def test_a_slower_card_shows_in_the_first_calls_times(
    virtual, monkeypatch, x, trains, slowdown, seconds, expected
):
    """With kernels of a nanosecond, the times are those of the host."""
    devices = [torch.device("vdev", index) for index in range(2)]
    clock = virtual.EventClock(lambda entry: seconds * bool(entry.flops) * slowdown ** (entry.device == 0))
    monkeypatch.setattr("pipehelper.runtime.balance._WORTH_TIMING", 0)
    with virtual.trace(clock=clock), torch.set_grad_enabled(trains):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
        pipe = Pipeline(model, devices, chunks=4, check=not trains)
        assert pipe.plan.balance == GUESSED
        is_told = trains and expected == BEST
        with (
            pytest.warns(UserWarning, match=r"75% of the work.*balance=\[2, 6\]")
            if is_told
            else nullcontext()
        ):
            pipe(x)
    assert pipe.plan.balance == (GUESSED if trains else expected)


def test_work_that_cannot_be_counted_is_not_judged(x):
    class CustomKernel(nn.Linear):
        def forward(self, x):
            return torch.ops.aten.linear.default(x, self.weight, self.bias)

    model = Funnel()
    model.layers[1] = CustomKernel(WIDTH, WIDTH)
    Pipeline(model, ["cpu"] * 2, chunks=2).forward_backward(x, loss)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (nn.functional.linear, [(2, 3, 4), (5, 4)]),
        (torch.Tensor.__matmul__, [(2, 3, 4), (2, 4, 5)]),
        (torch.addmm, [(5,), (3, 4), (4, 5)]),
        (torch.conv2d, [(2, 3, 8, 8), (5, 3, 3, 3)]),
        (torch.conv_transpose1d, [(2, 3, 8), (3, 5, 2)]),
        (torch.einsum, ["...ij,jk->...ik", (2, 3, 4), (4, 5)]),
        (nn.functional.scaled_dot_product_attention, [(2, 3, 4), (2, 6, 4), (2, 6, 4)]),
    ],
)
def test_multiplications_agree_with_pytorchs_counter(function, shapes):
    args = [shape if isinstance(shape, str) else torch.randn(shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # it misses fused kernels
        result = function(*args)
    assert (
        2 * multiplications(function.__name__, args, operands_of(args, {}), result)
        == counter.get_total_flops()
    )


def test_flux_is_told_to_give_its_double_blocks_less_room():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=4, num_single_layers=8, attention_head_dim=16, num_attention_heads=4,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=[4, 4, 8],
    )  # fmt: skip
    ids = {"img_ids": torch.zeros(32, 3), "txt_ids": torch.zeros(8, 3)}
    batch = {
        "timestep": torch.rand(2),
        "hidden_states": torch.randn(2, 32, 4),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "pooled_projections": torch.randn(2, 32),
    }
    pipe = Pipeline(model, ["cpu"] * 2, chunks=2, schedule="1f1b")
    with pytest.warns(UserWarning, match=re.escape("balance=[6, 6]")):
        pipe.forward_backward(batch, lambda model, chunk: model(**chunk, **ids).sample.square().mean())
