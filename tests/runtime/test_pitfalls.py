"""Things that users do which could go silently wrong, hang or leak. Each works, or says why not."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper import Along, Pipeline
from pipehelper.runtime import randomness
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

    def interrupted(dice, device):
        randomness._lock(device).acquire()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(randomness.Dice, "_take", interrupted)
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
