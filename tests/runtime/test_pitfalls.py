"""Things that users do which could go silently wrong, hang or leak. Each works, or says why not."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from pipehelper import Along, Pipeline
from pipehelper.runtime.layers import generators
from tests import support
from tests.support import WIDTH, assert_same_gradients, assert_trains_like_unsplit

CPUS = ["cpu", "cpu"]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def blocks(dropout=0.0):
    return [support.Block(dropout=dropout) for _ in range(4)]


def test_cutting_along_sequences_is_noticed(recwarn):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(8, 4, WIDTH)
    expected, pipe = model(x), Pipeline(model, CPUS, chunks=4)
    torch.testing.assert_close(pipe(Along(x, 1)), expected)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"Along\(x, 1\)"):
        Pipeline(model, CPUS, chunks=4)(x)


def test_labels_that_no_cross_entropy_reads_are_a_guess():
    def per_row(model, batch):
        scores = model(batch["ids"]).log_softmax(-1).gather(2, batch["labels"].clamp(min=0)[..., None])
        return -(scores[..., 0] * (batch["labels"] >= 0)).sum(1).mean()

    with pytest.warns(UserWarning, match="no cross-entropy was seen"):
        Pipeline(support.LanguageModel(), CPUS, chunks=4).forward_backward(support.tokens(), per_row)


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="new in torch 2.13")
@pytest.mark.filterwarnings("error")
def test_a_fused_cross_entropy_shows_its_shift():
    def loss(model, batch):
        hidden = model(batch["x"])[:, :-1].flatten(0, 1)
        return functional.linear_cross_entropy(hidden, model[0][0].weight, batch["labels"][:, 1:].flatten())

    batch = {"x": torch.randn(9, 6, WIDTH), "labels": support.tokens(vocabulary=WIDTH)["labels"]}
    assert_trains_like_unsplit(support.mlp(), CPUS, batch, loss)


def test_a_summed_loss_is_noticed_and_its_remedy_works():
    def total(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    batch = torch.randn(8, WIDTH), torch.randint(WIDTH, (8,))
    pipe = Pipeline(support.mlp(), CPUS, chunks=4)
    with pytest.warns(UserWarning, match="sums, not means"):
        pipe.forward_backward(batch, total)
    result = pipe.forward_backward(batch, total, weight=lambda _: 1, normalizer=1)
    torch.testing.assert_close(result.loss, total(pipe.model, batch).detach())


def test_a_criterion_is_no_compute_loss():
    with pytest.raises(TypeError, match="lambda model, chunk"):
        Pipeline(support.mlp(), CPUS).forward_backward(support.pairs(), nn.MSELoss())


def test_direct_calls_draw_fresh_masks_after_verify(accelerators):
    pipe, batch = Pipeline(nn.Sequential(*blocks(0.5)), accelerators, chunks=2), support.pairs()
    assert pipe.verify(batch, support.squared_error)
    assert not torch.equal(pipe.model(batch[0]), pipe.model(batch[0]))


def test_late_draws_are_fresh_beside_checkpoints():
    noise = []

    def loss(model, batch):
        if noise:
            noise.append(torch.randn(()).item())
        return support.squared_error(model, batch)

    pipe = Pipeline(Checkpointed(*blocks()), CPUS, chunks=2)
    pipe.forward_backward(support.pairs(), loss)
    noise.append(0.0)
    batch = support.pairs()
    for _ in range(4):
        pipe.forward_backward(batch, loss)
    assert len(set(noise)) == 9


def test_a_batch_that_the_pipeline_itself_computed(devices):
    model, (x, y) = support.mlp(), support.pairs()
    reference = copy.deepcopy(model)
    support.squared_error(reference, (reference(x), y)).backward()
    pipe = Pipeline(model, devices, chunks=2)
    pipe.forward_backward((pipe(x), y), support.squared_error)
    assert_same_gradients(model, reference)


def test_a_second_pipeline_in_the_loss_of_a_checkpointed_model(devices):
    critic = Pipeline(nn.Sequential(*blocks()), devices, chunks=2, recompute=True)
    pipe = Pipeline(Checkpointed(*blocks(0.5)), devices, chunks=2, timeout=60)
    pipe.forward_backward(support.pairs()[0], lambda model, x: critic(model(x)).mean())
    assert all(parameter.grad is not None for parameter in pipe.model.parameters())


def test_a_timeout_does_not_wait_for_the_generators():
    release, finished = threading.Event(), []
    model = Checkpointed(*blocks(0.5))
    model[3].dropout.register_forward_hook(lambda *_: finished.append(release.wait(60)) if armed else None)
    pipe, armed = Pipeline(model, CPUS, chunks=2, timeout=60), []
    pipe.forward_backward(support.pairs(), support.squared_error)
    armed.append(True)
    pipe._engine.timeout = 0.5
    try:
        with pytest.raises(TimeoutError):
            pipe.forward_backward(support.pairs(), support.squared_error)
        assert not finished
    finally:
        release.set()


def test_ctrl_c_in_a_direct_call_leaves_no_generator_locked(accelerators, monkeypatch):
    pipe = Pipeline(nn.Sequential(*blocks(0.5)), accelerators, chunks=2, timeout=20)

    def interrupted(lock, devices):
        generators._lock(devices[0]).acquire()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generators.GeneratorLock, "_acquire", interrupted)
        pipe.model(support.pairs()[0])
    assert pipe.forward_backward(support.pairs(), support.squared_error).loss.isfinite()


def test_an_input_may_be_refilled_before_the_backward_pass():
    model, x = support.mlp(), support.pairs()[0]
    reference = copy.deepcopy(model)
    reference(x).sum().backward()
    output = Pipeline(model, CPUS, chunks=2)(x)
    x.zero_()
    output.sum().backward()
    assert_same_gradients(model, reference)


def test_outputs_kept_on_the_model_do_not_pile_up():
    pipe, outputs = Pipeline(support.mlp(), CPUS, chunks=2), []
    for _ in range(5):
        pipe.model.last = pipe(support.pairs()[0])
        pipe.model.last.sum().backward()
        outputs.append(weakref.ref(pipe.model.last))
    gc.collect()
    assert not any(output() is not None for output in outputs[:3])


def test_lengths_for_packing_stay_usable(accelerators):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*blocks())

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.layers(x), lengths, batch_first=True)
            return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True, total_length=5)[0]

    batch = torch.randn(4, 5, WIDTH), torch.tensor([5, 4, 2, 1])
    assert_trains_like_unsplit(Recurrent(), accelerators, batch, lambda m, b: m(*b).square().mean(), chunks=2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone in torch 2.16")
def test_scripted_layers(devices):
    model, batch = support.mlp(4), support.pairs()
    reference = copy.deepcopy(model)
    support.squared_error(reference, batch).backward()
    scripted = nn.Sequential(*map(torch.jit.script, model))
    Pipeline(scripted, devices, chunks=2).forward_backward(batch, support.squared_error)
    assert_same_gradients(scripted, reference)


def test_a_tied_weight_that_the_forward_renormalises(accelerators):
    model = support.LanguageModel()
    model.embed.max_norm = 100.0
    assert_trains_like_unsplit(model, accelerators, support.tokens(), support.language_loss, chunks=1)


def test_a_head_that_was_replaced_afterwards_is_pointed_out(accelerators):
    pipe = Pipeline(support.LanguageModel(), accelerators, chunks=2)
    pipe.model.head = nn.Linear(WIDTH, support.VOCABULARY)
    with pytest.warns(UserWarning, match="head.weight is on a device that has no stage"):
        pipe.forward_backward(support.tokens(), support.language_loss)


def jacobian_penalty(model, x):
    return torch.func.vmap(torch.func.jacrev(model))(x).square().mean()


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_a_func_transform_spans_stages(schedule):
    model, x = support.mlp(4), torch.randn(8, support.WIDTH)
    support.assert_trains_like_unsplit(model, ["cpu", "cpu"], x, jacobian_penalty, schedule=schedule)


def test_a_func_transform_across_devices_is_refused(accelerators):
    pipe = Pipeline(support.mlp(4), ["cpu", accelerators[0]], chunks=2)
    with pytest.raises(RuntimeError, match=r"torch.func transform.*from cpu to"):
        pipe.forward_backward(torch.randn(8, support.WIDTH), jacobian_penalty)


def test_a_tangent_is_refused_between_devices(accelerators):
    def loss(model, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent.mean()

    with torch.no_grad(), pytest.raises(RuntimeError, match="forward-mode differentiation can follow"):
        Pipeline(support.mlp(4), accelerators[:2]).forward_backward(torch.randn(8, support.WIDTH), loss)


def with_a_frozen_critic(model, batch):
    guess = model(batch[0])
    model.requires_grad_(False)
    verdict = model(guess)
    model.requires_grad_(True)
    return (verdict - batch[1]).square().mean()


def with_tangents(model, batch):
    return sum(torch.func.jvp(model, batch[:1], batch[1:])).square().mean()


def with_cached_weights(model, batch):
    with parametrize.cached():
        return support.squared_error(model, batch)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (with_a_frozen_critic, r"changes 0\.0\..*requires_grad.*one at a time"),
        (with_tangents, "uses forward-mode differentiation.*one at a time"),
        (with_cached_weights, r"uses parametrize.cached\(\).*one at a time"),
    ],
)
def test_switches_that_chunks_would_share(loss, message):
    model = support.mlp(4)
    parametrize.register_parametrization(model[1][0], "weight", nn.Tanh())
    with pytest.warns(UserWarning, match=message):
        support.assert_trains_like_unsplit(model, ["cpu", "cpu"], support.pairs(8), loss, steps=5)


def test_a_changed_ignore_index_is_reported_and_then_learnt(devices):
    def ignoring(index):
        return lambda model, batch: functional.cross_entropy(
            model(batch["ids"]).flatten(0, 1), batch["labels"].flatten(), ignore_index=index
        )

    model, batch = support.LanguageModel(4), support.tokens()
    batch["labels"] = batch["labels"].masked_fill(batch["labels"] < 0, 3)
    pipe = support.assert_trains_like_unsplit(model, devices, batch, ignoring(2))
    with pytest.warns(UserWarning, match="now ignores index 3"):
        pipe.forward_backward(batch, ignoring(3))
    assert pipe.forward_backward(batch, ignoring(3)).weight == (batch["labels"] != 3).sum()


def test_positions_with_three_axes_beside_three_rows_are_not_cut_quietly(recwarn):
    def loss(model, batch):
        return (model(batch["x"]) * batch["positions"].sum(0)[..., None]).square().mean()

    model, x, positions = support.mlp(2), torch.randn(3, 5, support.WIDTH), torch.randint(5, (3, 3, 5))
    expected, pipe = loss(model, {"x": x, "positions": positions}), Pipeline(model, ["cpu"] * 2, chunks=3)
    torch.testing.assert_close(
        pipe.forward_backward({"x": x, "positions": Along(positions, 1)}, loss).loss, expected
    )
    assert not recwarn
    with pytest.warns(UserWarning, match=r"batch\['positions'\] has shape \[3, 3, 5\].*Along"):
        pipe.forward_backward({"x": x, "positions": positions}, loss)


def test_a_state_with_as_many_layers_as_rows_is_not_joined_quietly(recwarn):
    class Recurrent(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))[1]

    model, x = Recurrent(nn.Linear(8, 8), nn.GRU(8, 8, 2, batch_first=True)), torch.randn(8, 5, 8)
    torch.testing.assert_close(Pipeline(model, ["cpu"] * 2, chunks=3, balance=[1, 1])(x), model(x))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"output has shape \[2, 2, 8\]"):
        Pipeline(model, ["cpu"] * 2, chunks=4)(x)


class Passing(nn.Linear):
    def forward(self, state):
        h, mask, positions, nothing = state
        assert nothing is None and not mask.requires_grad
        return (super().forward(h) * mask + positions).tanh(), mask * 0.5, positions + 1, None


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("frozen", [0, 2])
def test_what_needs_no_gradient_is_carried_along(devices, frozen, recompute):
    def loss(model, batch):
        return model((*batch, None))[0].square().mean()

    model = nn.Sequential(*(Passing(8, 8).requires_grad_(index >= frozen) for index in range(4)))
    batch = *support.pairs(), torch.randint(2, (9, 1))
    support.assert_trains_like_unsplit(model, devices[:2], batch, loss, balance=[2, 2], recompute=recompute)


def test_evaluation_at_another_size_between_steps(devices):
    model = support.LanguageModel(4)
    reference, pipe = copy.deepcopy(model), Pipeline(model, devices, chunks=4)
    for length in (8, 13, 5):
        batch, ids = support.tokens(8, length), support.tokens(3, length + 1)["ids"]
        model.train()
        pipe.forward_backward(batch, support.language_loss)
        support.language_loss(reference, batch).backward()
        model.eval()
        with torch.no_grad():
            torch.testing.assert_close(pipe(ids), reference(ids))
    support.assert_same_gradients(model, reference)


def test_a_write_to_a_moved_tensor_beneath_the_users_function_mode_ends(accelerators):
    class Passes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    class Counts(nn.Linear):
        def forward(self, x):
            start = torch.zeros(1)
            count = start.to(x.device)
            return super().forward(x) * count.add_(2) * start.to(x.device)

    class Model(nn.Sequential):
        def forward(self, x):
            with Passes():
                return super().forward(x)

    model, x = Model(Counts(4, 4), Counts(4, 4)), torch.randn(2, 4)
    expected = model(x)
    torch.testing.assert_close(Pipeline(model, accelerators[:2], timeout=10)(x), expected)
