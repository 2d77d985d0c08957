"""With `check=True`, `forward_backward` gives the whole batch's gradient for any loss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Along, Chunks, Whole
from tests.check.tools import assert_steps_match, checked, said
from tests.support import (
    WIDTH,
    LanguageModel,
    assert_same_gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import Apply, Stack, assert_close, assert_trains_like_a_loop, layers_with

CPU = [torch.device("cpu")] * 2
WHOLE_LOSS, UNCUT = "runs on the whole batch, and only the calls of the model", "runs uncut"


def token_losses(model, batch, ignored=-100, shift=0):
    logits, labels = model(batch["ids"]), batch["labels"][:, shift:]
    logits = logits[:, : labels.shape[1]]
    mask = labels != ignored
    return -logits.log_softmax(-1).gather(2, (labels * mask).unsqueeze(2)).squeeze(2) * mask, mask


def masked_mean(model, batch, **options):
    each, mask = token_losses(model, batch, **options)
    return each.sum() / mask.sum()


def mean_of_rows(model, batch):
    each, mask = token_losses(model, batch)
    return (each.sum(1) / mask.sum(1)).mean()


def by_mask(model, batch):
    each, _ = token_losses(model, {**batch, "labels": batch["ids"]})
    return (each * batch["mask"]).sum() / batch["mask"].sum()


def by_padding(model, batch):
    return by_mask(model, {**batch, "mask": ~batch["padding"]})


def by_lengths(model, batch):
    return by_mask(model, {**batch, "mask": torch.arange(6) < batch["lengths"].unsqueeze(1)})


def by_row_weights(model, batch):
    each, _ = token_losses(model, {**batch, "labels": batch["ids"]})
    return (each.mean(1) * batch["importance"]).sum() / batch["importance"].sum()


def texts(rows=9):
    batch, lengths = tokens(rows), torch.randint(1, 7, (rows,))
    mask = torch.arange(6) < torch.randint(1, 7, (rows, 1))
    return batch | {
        "mask": mask.float(),
        "padding": ~mask.flip(0),
        "lengths": lengths,
        "importance": torch.rand(rows),
    }


LOSSES = {
    "cross-entropy": language_loss,
    "masked mean": masked_mean,
    "shifted": lambda model, batch: masked_mean(model, batch, shift=1),
    "mean of each row's mean": mean_of_rows,
    "sum": lambda model, batch: token_losses(model, batch)[0].sum() / 50,
    "mask": by_mask,
    "padding": by_padding,
    "lengths": by_lengths,
    "weights of rows": by_row_weights,
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_finds_the_weights_and_keeps_the_overlap(devices, name):
    assert_steps_match(LanguageModel(4), devices, [texts(), texts(21)], LOSSES[name])


@pytest.mark.parametrize("name", LOSSES)
def test_it_finds_them_without_gradients(name):
    model, batch = LanguageModel(2), texts(12)
    pipe = checked(model, CPU)
    with torch.no_grad(), said() as texts_said:
        result = pipe.forward_backward(batch, LOSSES[name])
        assert_close(result.loss, LOSSES[name](model, batch))
    assert len(result.chunk_losses) == 4 and not texts_said


def test_targets_that_are_missing_as_nan(devices):
    def loss(model, batch):
        is_known = ~batch[1].isnan()
        return (model(batch[0])[is_known] - batch[1][is_known]).square().mean()

    x, y = pairs()
    assert_steps_match(mlp(2), devices, [(x, y.masked_fill(torch.rand_like(y) < 0.4, torch.nan))], loss)


@pytest.mark.parametrize("name", ["masked mean", "mean of each row's mean", "shifted"])
def test_a_first_batch_without_padding_settles_nothing(name):
    full = {**tokens(), "labels": tokens()["ids"]}
    assert_steps_match(LanguageModel(2), CPU, [full, full, tokens(), tokens()], LOSSES[name])


def test_a_batch_without_padding_still_weighs_its_labels():
    batch = {**tokens(), "labels": tokens()["ids"]}
    assert checked(LanguageModel(2), CPU).forward_backward(batch, masked_mean).weight == 54


def test_padding_that_only_the_last_rows_of_a_large_batch_have():
    batch = {**tokens(64), "labels": tokens(64)["ids"]}
    batch["labels"][61:, 1:] = -100
    for loss in (masked_mean, mean_of_rows):
        assert_steps_match(LanguageModel(2), CPU, [batch], loss, chunks=16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["masked mean", "mean of each row's mean"])
def test_rounding_neither_raises_an_alarm_nor_hides_the_weights(dtype, name):
    def loss(model, batch):
        with torch.autocast("cpu", dtype):
            return LOSSES[name](lambda ids: model(ids).float(), batch)

    pipe = checked(LanguageModel(8, width=32), CPU)
    for batch in (tokens(), tokens(20), tokens(12)):
        result = pipe.forward_backward(batch, loss)
        assert result.weight == ((batch["labels"] >= 0).sum() if name == "masked mean" else len(batch["ids"]))
    assert not pipe.fallbacks


def contrastive(model, batch):
    scores = model(batch[0]) @ model(batch[1]).T
    return functional.cross_entropy(scores, torch.arange(len(scores)))


def stacked_pairs(model, batch):
    chosen, rejected = model(batch[0]).sum(1).chunk(2)
    return functional.softplus(rejected - chosen).mean()


def adjacent_pairs(model, batch):
    return functional.softplus(model(batch[0]).sum(1).view(-1, 2).diff()).mean()


def groups_of_six(model, batch):
    return model(batch[0]).sum(1).view(-1, 6).softmax(1)[:, 0].log().mean()


COUPLED = [
    contrastive,
    stacked_pairs,
    adjacent_pairs,
    groups_of_six,
    lambda model, batch: squared_error(model, batch).sqrt(),
    lambda model, batch: squared_error(model, batch) + 0.1 * model(batch[1]).var(0).mean(),
]


@pytest.mark.parametrize("loss", COUPLED)
def test_a_loss_that_couples_rows_is_taken_whole_and_the_model_still_overlaps(devices, loss):
    assert_steps_match(mlp(4), devices, [pairs(12), pairs(24)], loss, fallback=WHOLE_LOSS)


def test_a_whole_loss_with_recompute_dropout_and_a_scaler(devices):
    model, batch = layers_with(lambda: [nn.Dropout(1e-9)]), pairs(8)
    reference, scaler = copy.deepcopy(model), torch.amp.GradScaler(devices[0].type, init_scale=8.0)
    (8 * contrastive(reference, batch) / 2).backward()
    with pytest.warns(UserWarning, match=WHOLE_LOSS):
        result = checked(model, devices, recompute=True).forward_backward(
            batch, lambda *call: (contrastive(*call), "extra"), normalizer=16, scaler=scaler
        )
    assert_same_gradients(model, reference)
    assert_close(result.loss, contrastive(reference, batch) / 2)
    assert (result.weight, result.extras) == (8, ["extra"])


def test_indexes_of_the_batchs_own_rows_never_reach_a_device_out_of_range(accelerators):
    def loss(model, batch):
        return functional.cross_entropy(model(batch[0]) @ model(batch[0].flip(1)).T, batch[2])

    batch = (*pairs(12), torch.arange(12))
    assert_steps_match(mlp(2), accelerators, [batch], loss, fallback="cross_entropy got an index")


class Penalty(torch.autograd.Function):
    """Adds a loss of the layer's own in the backward pass, as some routers of experts do."""

    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(WIDTH),
        lambda: Apply(lambda x: x - 0.01 * x.mean(0)),
        lambda: Apply(lambda x: Penalty.apply(x, x.square().mean())),
    ],
)
def test_a_model_that_couples_rows_runs_uncut(devices, layer):
    model = layers_with(lambda: [layer(), nn.Tanh()], 2)
    assert_steps_match(model, devices, [pairs(), pairs(12)], squared_error, fallback=UNCUT, overlap=False)


def test_a_change_of_mode_is_checked_anew():
    model = layers_with(lambda: [nn.BatchNorm1d(WIDTH)], 2).eval()
    pipe = assert_steps_match(model, CPU, [pairs()], squared_error)
    model[1][1].train()
    with pytest.warns(UserWarning, match=r"BatchNorm \(1.1\)"):
        assert len(pipe.forward_backward(pairs(), squared_error).chunk_losses) == 1
    model[1][1].eval()
    assert len(pipe.forward_backward(pairs(), squared_error).chunk_losses) == 4


@pytest.mark.parametrize("at_first", [0.0, 1e-9])
def test_a_term_that_grows(at_first):
    model, batch = mlp(2), pairs()
    reference, pipe = copy.deepcopy(model), checked(model, CPU)

    def loss_with(strength):
        return lambda model, batch: squared_error(model, batch) + strength * contrastive(model, batch)

    pipe.forward_backward(batch, loss_with(at_first))
    model.zero_grad()
    with pytest.warns(UserWarning, match=WHOLE_LOSS):
        pipe.forward_backward(batch, loss_with(0.5))
    loss_with(0.5)(reference, batch).backward()
    assert_same_gradients(model, reference)


def test_a_term_that_begins_at_some_step(devices):
    model, batch, steps = mlp(2), pairs(), []
    reference, pipe = copy.deepcopy(model), checked(model, devices)

    def loss(model, batch):
        error = squared_error(model, batch)
        return error + contrastive(model, batch) if len(steps) >= 3 else error

    with said() as texts_said:
        for step in range(5):
            pipe.forward_backward(batch, loss)
            loss(reference, batch).backward()
            assert_same_gradients(model, reference)
            steps.append(step)
    assert len(texts_said) == 1 and "may be wrong" not in texts_said[0]


def test_a_term_that_only_a_later_chunk_has_is_reported():
    def loss(model, batch):
        error = squared_error(model, batch)
        return error + contrastive(model, batch) if batch[1].max() > 50 else error

    pipe, (x, y) = checked(mlp(2), CPU), pairs(8)
    pipe.forward_backward((x, y), loss)
    y[-1, 0] = 99
    pipe.forward_backward((x, y), loss)
    with pytest.warns(UserWarning, match="step before this one, whose gradient may be wrong"):
        pipe.forward_backward((x, y), loss)


def test_a_weight_of_zero_hides_the_coupling_only_until_it_has_moved():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Apply(_centred_gradient), nn.Linear(WIDTH, WIDTH))
    nn.init.zeros_(model[2].weight)
    reference, pipe = copy.deepcopy(model), checked(model, CPU, balance=[1, 2])
    with said() as texts_said:
        for batch in (pairs(), pairs()):
            squared_error(reference, batch).backward()
            pipe.forward_backward(batch, squared_error)
            assert_same_gradients(model, reference)
            for each in (model, reference):
                torch.optim.SGD(each.parameters(), lr=1, fused=True).step()
                each.zero_grad()
    assert len(texts_said) == 1


def _centred_gradient(x):
    mean = x.mean(0)
    return x - (mean - mean.detach())


def test_a_feature_that_a_hook_leaves_in_a_shared_dict(devices):
    features = {}

    def loss(model, batch):
        return squared_error(model, batch) + (features["first"] * batch[1]).mean()

    model = mlp(4)
    model[0].register_forward_hook(lambda module, args, output: features.update(first=output))
    assert_steps_match(model, devices, [pairs(8)], loss, fallback=UNCUT, overlap=False)


def test_a_tensor_with_a_graph_that_the_loss_closes_over():
    model, batch, weight = mlp(2), pairs(), torch.ones(WIDTH, requires_grad=True)
    squared_error(lambda x: model(x) * weight.exp(), batch).backward()
    expected, weight.grad, gain = weight.grad, None, weight.exp()
    with pytest.warns(UserWarning, match="graph all chunks would share"):
        checked(model, CPU).forward_backward(batch, lambda m, b: squared_error(lambda x: m(x) * gain, b))
    assert_close(weight.grad, expected)


def test_an_optimizer_in_the_backward_pass_steps_once_with_the_whole_gradient():
    def step(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    models, batch = [model := mlp(2), copy.deepcopy(model)], pairs()
    pipe = checked(model, CPU)
    for parameter in (*models[0].parameters(), *models[1].parameters()):
        parameter.register_post_accumulate_grad_hook(step)
    squared_error(models[1], batch).backward()
    with pytest.warns(UserWarning, match="A hook waits for the gradient"):
        pipe.forward_backward(batch, squared_error)
    assert_close(*(each.state_dict() for each in models))


def test_one_long_row_cut_along_its_tokens_is_not_cut():
    def run(model, x):
        return model.layers[1](model.layers[0](x).cumsum(1))

    batch = Along((torch.randn(1, 16, WIDTH), torch.randn(1, 16, WIDTH)), 1)
    assert_steps_match(Stack(mlp(2), run), CPU, [batch], squared_error, fallback=UNCUT, overlap=False)


@pytest.mark.parametrize("rows", [6, 9])
def test_tensors_without_rows_need_no_marker(devices, rows):
    """With six rows, the table's first dimension looks like the batch's."""

    def loss(model, batch):
        return ((batch["table"] @ model(batch["x"])) * batch["positions"][1].unsqueeze(2)).square().mean()

    batch = {
        "x": torch.randn(rows, 6, WIDTH),
        "table": torch.randn(6, 6),
        "positions": torch.randn(3, rows, 6),
    }
    assert_steps_match(mlp(2), devices, [batch], loss)


def test_a_batch_that_cannot_be_cut_has_the_models_calls_cut(devices):
    class Examples:
        def __init__(self):
            self.x, self.y = pairs()

    def loss(model, batch):
        return squared_error(model, (batch["examples"].x, batch["examples"].y)) * batch["scale"].mean()

    batch = {"scale": torch.rand(9), "examples": Examples()}
    assert_steps_match(mlp(2), devices, [batch], loss, fallback="is a Examples")


def test_markers_are_respected():
    def loss(model, batch):
        return squared_error(model, batch) * batch[2].sum()

    assert_steps_match(mlp(2), CPU, [(*pairs(), Whole(torch.rand(9)))], loss)


@pytest.mark.parametrize("name", ["mask", "mean of each row's mean", "sum"])
@pytest.mark.parametrize("rows", [(1, 6, 3), (1, 1, 1)])
def test_chunks_that_the_user_cut_get_the_right_weights(name, rows):
    model, parts = LanguageModel(2), list(map(texts, rows))
    whole = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    LOSSES[name](reference := copy.deepcopy(model), whole).backward()
    assert len(checked(model, CPU).forward_backward(Chunks(parts), LOSSES[name]).chunk_losses) == 3
    assert_same_gradients(model, reference)


def test_chunks_that_the_user_cut_stay_a_loop_under_a_coupled_loss():
    model, parts = mlp(2), [pairs(2), pairs(4)]
    with pytest.warns(UserWarning, match="that of a loop over them. It is neither"):
        result = checked(model, CPU).forward_backward(Chunks(parts), contrastive)
    assert_close(result.loss, (contrastive(model, parts[0]) + 2 * contrastive(model, parts[1])).detach() / 3)


def test_a_normalizer_counts_what_the_loss_is_a_mean_over():
    model, batches = LanguageModel(2), [texts(), texts(1), texts(12)]
    reference, pipe = copy.deepcopy(model), checked(model, CPU)
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    by_mask(reference, whole).backward()
    results = [pipe.forward_backward(batch, by_mask, normalizer=whole["mask"].sum()) for batch in batches]
    assert_same_gradients(model, reference)
    assert sum(result.weight for result in results) == whole["mask"].sum()


@pytest.mark.parametrize("rows", [1, 9])
def test_a_normalizer_whose_unit_the_batch_leaves_open_is_warned_of(rows):
    batch = {"ids": tokens(rows)["ids"], "mask": torch.ones(rows, 6)}
    with pytest.warns(UserWarning, match="may count targets"):
        checked(LanguageModel(2), CPU).forward_backward(batch, by_mask, normalizer=108)


def test_class_weights_also_where_the_first_batch_has_one_class(devices):
    def loss(model, batch):
        class_weights = torch.arange(1.0, WIDTH + 1, device=batch[0].device)
        return functional.cross_entropy(model(batch[0]), batch[1], class_weights)

    batches = [(pairs()[0], torch.randint(most, (9,))) for most in (1, WIDTH, WIDTH)]
    assert_steps_match(mlp(2), devices, batches, loss)


def test_lengths_in_a_list():
    def loss(model, batch):
        return by_lengths(model, {**batch, "lengths": torch.tensor(batch["lengths"])})

    batches = [{"ids": tokens()["ids"], "lengths": each} for each in ([6] * 9, [1, 2, 3, 4, 5, 6, 5, 4, 3])]
    assert_steps_match(LanguageModel(2), CPU, batches, loss)


def test_a_loss_in_bfloat16_keeps_the_weights_that_its_cross_entropy_shows():
    for seed in range(6):
        torch.manual_seed(seed)
        batch = tokens(16)
        with torch.no_grad():
            result = checked(LanguageModel(2).bfloat16(), CPU).forward_backward(batch, language_loss)
        assert result.weight == (batch["labels"] >= 0).sum()


def test_a_given_weight_is_used_if_it_is_right_and_corrected_if_not():
    def weight(chunk):
        return (chunk["ids"] % 3 + 1).sum()

    def loss(model, batch):
        return by_mask(model, {**batch, "mask": batch["ids"] % 3 + 1})

    for compute_loss, expected in ((loss, []), (masked_mean, ["The loss is not a mean over what weight="])):
        model, batch = LanguageModel(2), tokens()
        compute_loss(reference := copy.deepcopy(model), batch).backward()
        with said() as texts_said:
            result = checked(model, CPU).forward_backward(batch, compute_loss, weight=weight)
        assert_same_gradients(model, reference)
        assert len(result.chunk_losses) == 4
        assert [text[:40] for text in texts_said] == expected


def test_a_batch_that_proves_nothing_runs_whole_and_the_next_is_checked():
    x, y = pairs()
    alike = x[:1].expand(9, -1), y[:1].expand(9, -1)
    assert_steps_match(mlp(2), CPU, [alike, pairs(), pairs()], squared_error)
    model = layers_with(lambda: [Apply(lambda x: x + x.mean(0))], 2)
    assert_steps_match(model, CPU, [alike, pairs()], squared_error, fallback=UNCUT, overlap=False)


def test_an_error_of_the_users_own_comes_through_and_settles_nothing():
    pipe, broken = checked(mlp(2), CPU), [True]

    def loss(model, batch):
        if broken[0]:
            raise KeyError("a mistake")
        return squared_error(model, batch)

    with pytest.raises(KeyError, match="a mistake"):
        pipe.forward_backward(pairs(), loss)
    broken[0] = False
    assert len(pipe.forward_backward(pairs(), loss).chunk_losses) == 4
    assert not pipe.fallbacks


def test_without_the_check_the_same_model_is_a_loop_over_its_chunks():
    assert_trains_like_a_loop(mlp(2), CPU, pairs(8), contrastive)


def test_check_must_be_a_bool():
    with pytest.raises(ValueError, match="check must be True or False"):
        checked(mlp(2), CPU, check="yes")
