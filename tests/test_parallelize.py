"""`parallelize`: the model's own calls overlap, and nothing else about it changes."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipehelper import Chunks, Pipeline, Whole, parallelize
from tests import versions
from tests.integrations import tiny
from tests.overlap import overlapping, recorded
from tests.runtime.probes import worker_threads
from tests.support import (
    LanguageModel,
    assert_same_gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = ["cpu", "cpu"]


def both(model, devices, **options):
    return copy.deepcopy(model), parallelize(model, devices, **{"chunks": 4, "timeout": 60, **options})


def homes(model):
    return {name: tensor.device for name, tensor in model.state_dict().items()}


def assert_trains_alike(model, plain, batch=None, loss=language_loss):
    batch = batch or tokens()
    for each in (model, plain):
        each.zero_grad()
    with overlapping(model, backward=True):
        (found := loss(model, batch)).backward()
    (expected := loss(plain, batch)).backward()
    torch.testing.assert_close(found.cpu(), expected)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("check", [True, False])
def test_an_ordinary_loop_overlaps_from_its_first_step(devices, check):
    plain, model = both(LanguageModel(), devices, check=check)
    for _ in range(2):
        assert_trains_alike(model, plain)


def test_the_model_is_as_it_was(devices):
    given, calls = LanguageModel(), []
    given.register_forward_hook(lambda module, args, output: calls.append(len(output)))
    before = inspect.signature(given.forward), list(given.state_dict()), set(dir(given)), repr(given)
    assert parallelize(given, devices, chunks=4) is given and type(given) is LanguageModel
    assert (
        inspect.signature(given.forward),
        list(given.state_dict()),
        set(dir(given)),
        repr(given),
    ) == before
    assert given(tokens()["ids"]).is_cpu
    assert calls == [9]


def test_a_model_that_couples_rows_runs_whole_and_says_so(devices):
    class Centred(nn.Sequential):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    plain, model = both(Centred(*mlp()), devices)
    x, _ = pairs()
    with pytest.warns(UserWarning, match="runs uncut"):
        torch.testing.assert_close(model(x), plain(x))
    assert len(Pipeline.of(model).fallbacks) == 1


class Encoder(nn.Module):
    """Passes a dict of features along and adds to it, as sentence-transformers does."""

    def __init__(self):
        super().__init__()
        self.inner = LanguageModel()

    def forward(self, features):
        if not isinstance(features, dict):
            return self.encode(features)
        features["logits"] = self.inner(features["ids"])
        return features

    def encode(self, texts):
        return self.inner(torch.tensor([[ord(letter) % 11 for letter in text] for text in texts]))


def test_a_method_that_calls_the_inner_model_overlaps(devices):
    plain, model = both(Encoder(), devices)
    texts = ["one", "two", "six", "ten", "for", "ate"]
    for call in (Encoder.encode, Encoder.__call__):
        with overlapping(model):
            torch.testing.assert_close(call(model, texts).cpu(), plain.encode(texts))


def test_what_a_call_does_to_its_arguments_reaches_the_caller(devices):
    plain, model = both(Encoder(), devices)
    for _ in range(2):
        features = {"ids": tokens()["ids"]}
        with overlapping(model):
            model(features)
        torch.testing.assert_close(features["logits"].cpu(), plain.inner(features["ids"]))


@pytest.mark.parametrize("rows", [0, 1])
def test_batches_too_small_to_cut(devices, rows):
    plain, model = both(mlp(), devices)
    x, _ = pairs(rows)
    torch.testing.assert_close(model(x), plain(x))


def test_markers_work_in_the_models_call(devices):
    class Masked(nn.Sequential):
        def forward(self, x, mask):
            return super().forward(x @ mask)

    plain, model = both(Masked(*mlp()), devices)
    x, mask = pairs(rows=8)
    for rows, given in ((x, x), (x[:1], x[:1]), (x, Chunks(x.split([5, 3])))):
        torch.testing.assert_close(model(given, Whole(mask)), plain(rows, mask))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_model(accelerators, reentrant):
    plain, model = both(mlp(), CPU if reentrant else accelerators)
    x = pairs()[0].requires_grad_()
    for each in (plain, model):
        checkpoint(each, x, use_reentrant=reentrant).square().sum().backward()
    assert_same_gradients(model, plain)


def test_a_transform_around_the_model():
    plain, model = both(mlp(), CPU)
    x, _ = pairs()
    torch.testing.assert_close(torch.func.jacrev(model)(x), torch.func.jacrev(plain)(x))


def test_moves_are_ignored_and_casts_apply(accelerators):
    plain, model = both(LanguageModel(), accelerators)
    before, outer = homes(model), nn.Sequential(model, nn.Linear(2, 2))
    assert model.to(accelerators[0]) is model.cuda() is model.cpu() is model
    model.layers.to(accelerators[1])
    outer.to(accelerators[1], torch.float64)
    assert homes(model) == before and outer[1].weight.device == accelerators[1]
    assert model.head.weight is model.embed.weight
    assert_trains_alike(model, plain.double())
    assert_trains_alike(model.float(), plain.float())


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_is_parallelized_and_has_its_own_weights(devices, duplicate):
    plain, model = both(LanguageModel(), devices, recompute=True)
    model(tokens()["ids"])
    other = duplicate(duplicate(model)).to(devices[0])
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert homes(other) == homes(model)
    other(tokens()["ids"])
    assert Pipeline.of(other) is not Pipeline.of(model)
    assert Pipeline.of(other).plan == Pipeline.of(model).plan
    assert_trains_alike(other, plain)


def test_a_copy_of_a_part_is_an_ordinary_placed_module(accelerators):
    plain, model = both(Encoder(), accelerators)
    part, ids = copy.deepcopy(model.inner), tokens()["ids"]
    torch.testing.assert_close(part(ids), plain.inner(ids))
    assert set(homes(part.cpu()).values()) == {torch.device("cpu")}


def test_a_pickle_that_is_loaded_onto_the_host_is_a_plain_model(accelerators):
    plain, model = both(LanguageModel(), accelerators)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    torch.testing.assert_close(loaded(ids := tokens()["ids"]), plain(ids))
    assert set(homes(loaded.to(accelerators[0])).values()) == {accelerators[0]}


def test_closing_leaves_an_ordinary_placed_model(accelerators):
    plain, model = both(LanguageModel(), accelerators)
    before, others = homes(model), worker_threads()
    model(tokens()["ids"])
    assert worker_threads() - others
    Pipeline.of(model).close()
    torch.testing.assert_close(model(ids := tokens()["ids"]), plain(ids))
    assert homes(model) == before and worker_threads() <= others
    with pytest.raises(ValueError, match="no open pipeline"):
        Pipeline.of(model)
    assert set(homes(pickle.loads(pickle.dumps(model.cpu()))).values()) == {torch.device("cpu")}


def test_a_newer_pipeline_takes_over(accelerators):
    plain, model = both(LanguageModel(), accelerators)
    first, second = Pipeline.of(model), Pipeline(model, accelerators[:2], chunks=4)
    assert Pipeline.of(model) is Pipeline.of(model.layers) is second
    with recorded(model) as overlaps:
        model(tokens()["ids"])
    assert not overlaps
    parallelize(model, accelerators[1:], chunks=3)
    first.close()
    assert_trains_alike(model, plain)


def test_the_pipeline_of_a_parallelized_model_has_all_its_methods(devices):
    plain, model = both(LanguageModel(), devices)
    pipe, batch = Pipeline.of(model), tokens()
    assert pipe.verify(batch, language_loss)
    pipe.forward_backward(batch, language_loss)
    language_loss(plain, batch).backward()
    assert_same_gradients(model, plain)
    torch.testing.assert_close(pipe(batch["ids"]), plain(batch["ids"]))


def test_a_dropped_model_is_freed_with_its_threads():
    gc.collect()
    before, model = worker_threads(), parallelize(mlp(), CPU, chunks=2)
    model(pairs()[0]).sum().backward()
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None and worker_threads() <= before


def test_transformers_generates_trains_and_saves(devices, tmp_path):
    plain, model = both(tiny.llama(), devices)
    prompts = {**tiny.prompts(), "max_new_tokens": 3}
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert torch.equal(model.generate(**prompts), plain.generate(**prompts))
    assert_trains_alike(model, plain, tiny.texts(), tiny.own_loss)
    outputs = [each(ids := torch.arange(12).view(4, 3), use_cache=True) for each in (model, plain)]
    torch.testing.assert_close(
        model(ids[:, :1], **versions.with_cache(versions.cache_of(outputs[0]))).logits,
        plain(ids[:, :1], **versions.with_cache(versions.cache_of(outputs[1]))).logits,
    )
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict())


def test_adapters_may_be_added_afterwards(devices):
    def adapted(model):
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["lm_head"])
        torch.manual_seed(1)
        return peft.get_peft_model(model, config)

    plain, model = map(adapted, both(tiny.llama(), devices))
    assert_trains_alike(model, plain, tiny.texts(), tiny.own_loss)


@pytest.mark.parametrize("prepare", [Pipeline, parallelize])
@pytest.mark.parametrize("workers", [4, 2])
def test_a_second_model_in_the_loss_takes_turns_with_the_first(devices, prepare, workers):
    models = [mlp(), mlp(), mlp().requires_grad_(False)]
    plain, (x, _) = copy.deepcopy(models), pairs()

    def loss(model, x, critic=models[1], teacher=models[2]):
        with torch.no_grad():
            target = teacher(x)
        return (critic(model(x)) - target).square().mean()

    pipe = Pipeline(models[0], devices, chunks=4, timeout=60)
    others = [prepare(model, devices[:workers]) for model in models[1:]]
    for _ in range(2):
        loss(plain[0], x, *plain[1:]).backward()
        with pipe.profile() as profile, overlapping(models[0], backward=True):
            pipe.forward_backward(x, loss)
        assert_same_gradients(nn.ModuleList(models), nn.ModuleList(plain))
    assert len({span.turn.stage for span in profile.timeline.spans}) == 4 + 2 * workers and others


def test_a_parallelized_teacher_overlaps_inside_a_loss_that_is_taken_whole(devices):
    (plain, model), (plain_teacher, teacher) = both(mlp(), devices), both(mlp(), devices)
    x, _ = pairs()

    def loss(model, x, teacher=teacher):
        return (model(x) @ teacher(x).T).logsumexp(0).mean()

    with pytest.warns(UserWarning, match="only the calls of"):
        Pipeline.of(model).forward_backward(x, loss)
    with overlapping(teacher, backward=True):
        Pipeline.of(model).forward_backward(x, loss)
    (2 * loss(plain, x, plain_teacher)).backward()
    assert_same_gradients(nn.ModuleList([model, teacher]), nn.ModuleList([plain, plain_teacher]))


@pytest.mark.parametrize("keep", ["dict", "list", "attribute"])
def test_features_that_a_hook_keeps_are_the_whole_batchs(devices, keep):
    def loss(model, x):
        features, kept, holder = {}, [], type("Holder", (), {})()
        hooks = {
            "dict": lambda module, args, output: features.update(last=output),
            "list": lambda module, args, output: kept.append(output),
            "attribute": lambda module, args, output: setattr(holder, "last", output),
        }
        with model[2].register_forward_hook(hooks[keep]):
            output = model(x)
        return output.mean() + [*features.values(), *kept, *vars(holder).values()][-1].square().mean().cpu()

    (plain, model), (x, _) = both(mlp(), devices), pairs()
    with pytest.warns(UserWarning, match="runs uncut"):
        for _ in range(2):
            loss(model, x).backward()
    (2 * loss(plain, x)).backward()
    assert_same_gradients(model, plain)


def doubling_the_gains(forward):
    @functools.wraps(forward)
    def call(self, x):
        self.gains["all"] *= 2
        try:
            return forward(self, x)
        finally:
            self.gains["all"] /= 2

    return call


class Gained(nn.Sequential):
    def __init__(self, logs=False):
        super().__init__(*mlp())
        self.gains, self.log = {"all": 0.5}, [] if logs else None

    @torch.autocast("cpu", enabled=False)
    @doubling_the_gains
    def forward(self, x):
        for layer in self:
            x = layer(x) * self.gains["all"]
            if self.log is not None:
                self.log[:] = [1.0 - sum(self.log)]
        return x


def test_a_decorator_that_sets_the_model_up_runs_once_around_the_chunks(devices):
    plain, model = both(Gained(), devices)
    for _ in range(2):
        assert_trains_alike(model, plain, pairs(), squared_error)
    assert model.gains == plain.gains and not Pipeline.of(model).fallbacks


def test_state_of_the_body_is_still_reported():
    plain, model = both(Gained(logs=True), CPU)
    with pytest.warns(UserWarning, match="one at a time"):
        torch.testing.assert_close(model(x := pairs()[0]), plain(x))


def test_a_library_may_put_back_the_forward_that_it_found(devices):
    plain, model = copy.deepcopy(given := LanguageModel()), given
    found = {module: module.forward for module in (model, *model.layers)}
    parallelize(model, devices, chunks=4, timeout=60)
    for module, forward in found.items():
        module.forward = forward
    model(tokens()["ids"])
    assert_trains_alike(model, plain)


def test_the_state_of_an_optimizer_returns_to_its_parameters(accelerators):
    plain, model = both(mlp(), accelerators)
    x, _ = pairs()
    for each in (plain, model):
        optimizer = torch.optim.Adam(each.parameters())
        for _ in range(2):
            each(x).sum().backward()
            optimizer.step()
            for state in optimizer.state.values() if each is model else ():
                state["exp_avg"] = state["exp_avg"].to(accelerators[0])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_a_hook_on_one_output_is_told_that_anothers_gradient_passes_it_by():
    output = parallelize(tiny.llama(), CPU, chunks=2)(**tiny.texts())
    output.logits.retain_grad()
    with pytest.warns(UserWarning, match="no gradient passes through it"):
        output.loss.backward()
