import copy
import math
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional

from pipehelper import Chunks
from pipehelper.integrations.distributed import Stages, load, save
from pipehelper.integrations.distributed.program import Program
from tests.distributed.ranks import gathered, on_ranks
from tests.support import LanguageModel, language_loss, mlp, pairs, squared_error, tokens
from tests.training.tools import Apply

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch's stages cannot receive integers")


def split(model, batch, loss, group, **options):
    """`model` in stages, and an unsplit copy."""
    reference = copy.deepcopy(model)
    return Stages(
        model, batch, loss, process_group=group, **{"device": "cpu", "chunks": 3, **options}
    ), reference


def own(model):
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.is_meta}


def assert_own_gradients(model, reference):
    expected = {name: reference.get_parameter(name).grad for name in own(model)}
    torch.testing.assert_close(
        {name: p.grad for name, p in own(model).items()}, expected, rtol=1e-4, atol=1e-5
    )


def assert_step(stages, reference, batch, loss, whole=None):
    for model in (stages.model, reference):
        model.zero_grad()
    expected = loss(reference, copy.deepcopy(whole or batch))
    expected.backward()
    result = stages.forward_backward(batch)
    torch.testing.assert_close(result.loss, expected.detach())
    assert_own_gradients(stages.model, reference)
    return result


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.usefixtures("transformers")
@on_ranks(2, 3)
def test_transformers_match_the_unsplit_model_over_five_steps(group, name):
    from tests.distributed import models

    stages, reference = split(
        models.build(name),
        models.padded(),
        None,
        group,
        chunks=4,
        balance=None if group.size() == 2 else [1] * 3,
    )
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (stages.model, reference)]
    for batch in (models.padded() for _ in range(5)):
        result = assert_step(stages, reference, batch, lambda model, batch: model(**batch).loss)
        assert result.weight == (batch["labels"][:, 1:] != -100).sum()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert norm > 0.5
        torch.testing.assert_close(stages.clip_grad_norm_(0.5), norm)
        for optimizer in optimizers:
            optimizer.step()
    for key, parameter in own(stages.model).items():
        torch.testing.assert_close(parameter, reference.get_parameter(key))


@pytest.mark.parametrize("on_meta", [False, True])
@on_ranks(3)
def test_a_rank_holds_only_its_own_weights(group, on_meta):
    batch = tokens()
    torch.manual_seed(0 if on_meta else group.rank())
    with torch.device("meta" if on_meta else "cpu"):
        model = LanguageModel(3)
    before = list(model.parameters())
    split(model, batch, language_loss, group, balance=[1, 1, 1])
    parts = [{"embed", "layers.0"}, {"layers.1"}, {"layers.2", "norm", "embed"}][group.rank()]
    assert {".".join(name.split(".")[:-1][:2]) for name in own(model)} == parts
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    first, _, last = gathered(torch.zeros(11, 8) if group.rank() == 1 else model.head.weight, group)
    assert torch.equal(first, last)
    assert not torch.equal(*gathered(model.layers[group.rank()].up.weight, group)[:2])


@on_ranks(2)
def test_shapes_may_change_and_chunks_may_differ(group):
    stages, reference = split(LanguageModel(2), tokens(), language_loss, group, balance=[1, 1])
    empty = tokens()
    empty["labels"][:3] = -100
    for batch in (empty, tokens(7), tokens(1, 4), tokens()):
        assert_step(stages, reference, batch, language_loss)
    long, short = tokens(3), tokens(1, 4)
    whole = {key: torch.cat([long[key], functional.pad(short[key], (0, 2), value=0)]) for key in long}
    whole["labels"][-1, -2:] = -100
    assert_step(stages, reference, Chunks([long, short]), language_loss, whole)
    empty["labels"][:] = -100
    stages.model.zero_grad()
    assert stages.forward_backward(empty).loss == 0
    assert all(parameter.grad is None for parameter in stages.model.parameters())


@on_ranks(2)
def test_accumulation_sums_a_tied_gradient_once(group):
    stages, reference = split(
        LanguageModel(2), whole := tokens(18), language_loss, group, chunks=6, balance=[2, 0]
    )
    language_loss(reference, whole).backward()
    for half in (slice(6), slice(6, 18)):
        batch = {key: value[half] for key, value in whole.items()}
        stages.forward_backward(batch, normalizer=(whole["labels"] != -100).sum())
    assert_own_gradients(stages.model, reference)
    for order in (1, math.inf):
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 1e9, order)
        torch.testing.assert_close(stages.clip_grad_norm_(1e9, order), expected)


@on_ranks(2)
def test_targets_are_counted_as_the_loss_prepares_them(group):
    classes = torch.rand(11)

    def loss(model, ids):
        targets = ids.roll(-1, 1)
        targets[:, -1] = 0
        return functional.cross_entropy(model(ids).transpose(1, 2), targets, classes, ignore_index=0)

    ids = tokens()["ids"]
    stages, reference = split(LanguageModel(2), ids, loss, group, schedule="gpipe")
    assert_step(stages, reference, ids, loss)


@on_ranks(1)
def test_targets_that_cannot_be_counted_ahead_get_a_warning(group):
    def loss(model, batch):
        output = model(batch[0])
        return functional.cross_entropy(output, output.argmin(1), ignore_index=9)

    stages, _ = split(mlp(1), batch := pairs(), loss, group)
    with pytest.warns(UserWarning, match="weight="):
        stages.forward_backward(batch)
    assert stages.forward_backward(batch, weight=lambda chunk: 2).weight == 6


class Tangled(nn.Module):
    """A long skip, a borrowed weight, an unused one, in-place layers, and values that need no gradient."""

    def __init__(self):
        super().__init__()
        self.stem, self.unused, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), 1.0
        self.layers = nn.ModuleList(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)) for _ in range(3))

    def forward(self, x):
        skip, gate = self.stem(x).t().chunk(2)
        mask, x = x > 0, self.stem(x)
        for layer in self.layers:
            x = layer(x)
        x = functional.linear(x * mask, self.stem.weight)
        return self.gain * x * torch.cat([skip, gate.detach()]).t()


@on_ranks(3)
def test_a_tangled_model_follows_changes_of_attributes_and_freezing(group):
    stages, reference = split(Tangled(), batch := pairs(), squared_error, group, balance=[1, 1, 1])
    assert_step(stages, reference, batch, squared_error)
    stages.model.gain = reference.gain = 3.0
    assert_step(stages, reference, batch, squared_error)
    for model in (stages.model, reference):
        model.stem.requires_grad_(False)
        model.layers[0].requires_grad_(False)
    assert_step(stages, reference, batch, squared_error)


@on_ranks(2)
def test_dropout_is_repeatable_and_evaluation_has_none(group):
    stages, reference = split(LanguageModel(2, dropout=0.5), batch := tokens(), language_loss, group)
    losses = []
    for reseed in (True, False, True):
        if reseed:
            torch.manual_seed(1)
        losses.append(stages.forward_backward(batch).loss)
    assert losses[0] == losses[2] != losses[1]
    assert torch.equal(*gathered(torch.rand(3), group))  # so that random batches stay the same on all ranks
    stages.model.eval().zero_grad()
    with torch.no_grad():
        torch.testing.assert_close(
            stages.forward_backward(batch).loss, language_loss(reference.eval(), batch)
        )
    assert all(parameter.grad is None for parameter in stages.model.parameters())


@on_ranks(2)
def test_batch_norm_is_that_of_a_loop_over_the_chunks(group):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2)))
    stages, reference = split(model, batch := pairs(12), squared_error, group)
    with pytest.warns(UserWarning, match="BatchNorm"):
        stages.forward_backward(batch)
    for chunk in zip(*(tensor.chunk(3) for tensor in batch), strict=True):
        (squared_error(reference, chunk) / 3).backward()
    assert_own_gradients(model, reference)
    torch.testing.assert_close(model[group.rank()].state_dict(), reference[group.rank()].state_dict())


@on_ranks(2)
def test_recomputing_repeats_dropout_and_changes_no_gradient(group):
    batch, models, runs = pairs(), [], []
    for recompute in (False, True):
        torch.manual_seed(1)
        models.append(nn.Sequential(*(nn.Sequential(nn.ELU(True), nn.Dropout(), mlp(1)) for _ in range(2))))
        models[-1][0].pop(0)
        stages, _ = split(models[-1], batch, squared_error, group, balance=[1, 1], recompute=recompute)
        with mock.patch.object(Program, "_call", autospec=True, side_effect=Program._call) as call:
            stages.forward_backward(batch)
        runs.append(call.call_count)
    assert runs == [3, 6]
    assert_own_gradients(*models)
    with pytest.raises(ValueError, match="twice under recompute"):
        split(mlp(1).append(nn.BatchNorm1d(8)), batch, squared_error, group, balance=[1, 1], recompute=True)


class Counting(nn.Linear):
    def __init__(self, calls):
        super().__init__(8, 8)
        self.calls = calls

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x)


@on_ranks(1)
def test_state_that_a_trace_would_freeze_is_named(group):
    with pytest.raises(ValueError, match=r"because of 1\.calls: it is assigned to"):
        split(mlp(1).append(Counting(nn.Buffer(torch.zeros(())))), pairs(), squared_error, group, balance=[2])
    with pytest.warns(UserWarning, match=r"changes 1\.calls .* will keep 0"):
        split(mlp(1).append(Counting(0)), pairs(), squared_error, group, balance=[2])


@on_ranks(2)
def test_autocast_and_an_overflow_in_one_stage(group):
    stages, reference = split(mlp(2), batch := pairs(), squared_error, group)
    optimizer, scaler = torch.optim.SGD(stages.model.parameters(), 1.0), torch.amp.GradScaler("cpu", 8)
    hook = stages.model[0][0].bias.register_hook(lambda gradient: gradient * torch.inf)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            stages.forward_backward(batch, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
        hook.remove()
    for chunk in zip(*(tensor.chunk(3) for tensor in batch), strict=True):
        with torch.autocast("cpu", torch.bfloat16):
            loss = squared_error(reference, chunk) / 3
        loss.backward()
    assert_own_gradients(stages.model, reference)


@on_ranks(4)
def test_replicas_of_stages(group):
    replica, stage = divmod(group.rank(), 2)
    across = [dist.new_group(members) for members in ([0, 2], [1, 3])][stage]
    along = [dist.new_group(members) for members in ([0, 1], [2, 3])][replica]
    reference, whole = LanguageModel(2), tokens(18)
    torch.manual_seed(replica)
    stages, _ = split(LanguageModel(2), whole, language_loss, along, replica_group=across, balance=[1, 1])
    expected = language_loss(reference, whole)
    expected.backward()
    count = (whole["labels"] != -100).sum()

    def step(*rows):
        batch = {key: value[rows[replica]] for key, value in whole.items()}
        return stages.forward_backward(batch, normalizer=count).loss

    with stages.no_sync():
        loss = step(slice(3), slice(3, 9))
    torch.testing.assert_close(loss + step(slice(9, 18), slice(0)), expected.detach())
    assert_own_gradients(stages.model, reference)
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    torch.testing.assert_close(stages.clip_grad_norm_(1.0), norm)
    with pytest.raises(ValueError, match="only this rank in common"):
        split(mlp(4), pairs(), squared_error, group, replica_group=across)

    model = mlp(2)
    if replica:
        model[1][0].bias = None  # only the second stages differ, and yet the first must not go on alone
    with pytest.raises(ValueError, match="same model on every rank" if stage else "on rank 1"):
        Stages(model, pairs(), squared_error, device="cpu", process_group=along, replica_group=across)
    assert not any(parameter.is_meta for parameter in model.parameters())


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def hooked(x):
    x.register_hook(torch.neg)
    return x


OUTSIDER = torch.ones(8, requires_grad=True)
OBSTACLES = {
    "branches on the values": lambda x: x if x.sum() > 0 else -x,
    "cannot trace it": lambda x: x * float(x.detach().numpy().sum()),
    "custom autograd function": Reverse.apply,
    "gradient hook": hooked,
    "no parameter of the model": lambda x: x * OUTSIDER,
    "fixed shape": lambda x: x[x[:, 0] > 0],
}


@pytest.mark.parametrize("reason", OBSTACLES)
@on_ranks(2)
def test_the_part_that_stops_a_split_is_named(group, reason):
    model = mlp(2)
    model[0].append(Apply(OBSTACLES[reason]))
    with pytest.raises(ValueError, match=rf"because of 0\.2.*{reason}"):
        split(model, pairs(), lambda model, batch: model(batch[0]).sum(), group, balance=[1, 1])
    assert len(own(model)) == 4


@on_ranks(2)
def test_a_cut_that_would_change_the_result_is_refused(group):
    def written_through_a_view(model, batch):
        view = (x := model[0](batch[0]) + 1)[:, 0]
        return model[1](x).sum() + x.mul_(2).sum() + view.sum()

    def inside_one_block(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(batch[0]).sum()

    with pytest.raises(ValueError, match="writes in place"):
        split(mlp(2), pairs(), written_through_a_view, group, balance=[1, 1])
    with pytest.raises(ValueError, match=r"because of 1: .* autocast"):
        split(mlp(2), pairs(), inside_one_block, group, balance=[1, 1])


@on_ranks(2)
def test_bad_input_is_refused_on_every_rank(group):
    batch = pairs()
    for model, options, message in [
        (mlp(1), {}, "2 ranks, but layers for 1"),
        (mlp(2), {"schedule": "zb-v"}, "choose from 1f1b, gpipe"),
        (mlp(2), {"chunks": 0}, "chunks must be"),
        (mlp(2 + group.rank()), {}, "same model on every rank"),
        (mlp(3), {"balance": [1 + group.rank(), 2 - group.rank()]}, "cut the model differently"),
    ]:
        with pytest.raises(ValueError, match=message):
            split(model, batch, squared_error, group, **options)
    torch.manual_seed(0)
    stages, reference = split(mlp(2), batch, squared_error, group)
    with pytest.raises(ValueError, match="same batch"):
        stages.forward_backward((batch[0].roll(group.rank(), 0), batch[1]))
    with pytest.raises(ValueError, match="requires grad"):
        stages.forward_backward((batch[0].clone().requires_grad_(), batch[1]))
    with pytest.raises(ValueError, match="normalizer is 0"):
        stages.forward_backward(batch, normalizer=0)
    with pytest.raises(ValueError, match="max_norm must be positive"):
        stages.clip_grad_norm_(math.nan)
    with pytest.raises(RuntimeError, match="reduction dim"):
        stages.forward_backward(pairs(width=5))
    assert_step(stages, reference, batch, squared_error)


def test_stages_need_torch_distributed():
    with pytest.raises(ValueError, match="torchrun"):
        Stages(mlp(), pairs(), squared_error)


@pytest.mark.usefixtures("transformers")
@on_ranks(2)
def test_a_meta_transformer_gets_weights_that_a_plain_model_can_load(group, tmp_path):
    from tests.distributed import models

    with torch.device("meta"):
        model = models.build("llama")
    stages, _ = split(model, batch := models.padded(3), None, group, balance=[2, 1])
    save(tmp_path, model=stages)
    load(tmp_path, model=(plain := models.build("llama")))
    assert 0.15 < plain.lm_head.weight.std() < 0.25
    assert_step(stages, plain, batch, lambda model, batch: model(**batch).loss)
