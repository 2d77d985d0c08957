"""`attach` leaves any trainer its stock weights and metrics, whatever its own methods do."""

import copy
import gc
import warnings
from types import MethodType

import pytest
import torch
import transformers as hf
from accelerate import dispatch_model
from torch import nn
from torch.nn import functional

from pipehelper import Chunks, Pipeline, parallelize
from pipehelper.integrations.transformers import PipelineTrainer, attach, load
from tests.integrations import test_batches, tiny
from tests.integrations.trainers import assert_same_run, rows_of, texts, weights
from tests.overlap import overlapping, recorded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = [torch.device("cpu")] * 2
WINDOW = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 3}
ONE_ROW = {**WINDOW, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}


@pytest.fixture
def compare(arguments):
    """Train with and without the line, and return both trainers. The last window of an epoch is short."""

    def run(kind=hf.Trainer, devices=CPU, settings=WINDOW, model=None, data=None, overlaps=True, **options):
        model, data = model or tiny.llama(), data or texts()
        start, config = weights(model), options.pop("config", hf.TrainingArguments)
        prepare = options.pop("prepare", lambda trainer: attach(trainer, devices, chunks=4, timeout=60))
        stock, ours = (
            kind(
                each,
                arguments(devices[0], config, **settings),
                train_dataset=data,
                eval_dataset=data,
                **options,
            )
            for each in (copy.deepcopy(model), model)
        )
        stock.train()
        assert prepare(ours) is ours and type(ours) is kind
        with overlapping(model, backward=True) if overlaps else recorded(model):
            ours.train()
        assert_same_run(ours, stock, start)
        return stock, ours

    return run


def scores(model, inputs):
    labels = inputs["labels"][:, 1:]
    logits = model(input_ids=inputs["input_ids"]).logits[:, :-1].transpose(1, 2)
    return functional.cross_entropy(logits, labels, reduction="none").sum(1)


def score(prediction):
    return {"score": float(abs(prediction.predictions).mean() + prediction.label_ids.max())}


@pytest.mark.parametrize("options", [{}, {"compute_metrics": score}], ids=["loss only", "metrics"])
def test_single_rows_overlap_in_training_and_evaluation(compare, devices, options):
    stock, ours = compare(devices=devices, settings=ONE_ROW, **options)
    expected = stock.evaluate()
    with overlapping(ours.model):
        found = ours.evaluate()
    names = ["eval_loss", *["eval_score"] * bool(options)]
    assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-4)


def test_predictions_keep_their_order_and_a_short_last_batch(arguments):
    model, data = tiny.llama(), texts()
    args = arguments(CPU[0], per_device_eval_batch_size=3)
    expected = hf.Trainer(copy.deepcopy(model), args).predict(data)
    trainer = attach(hf.Trainer(model, args), CPU)  # by default, so small a batch is not cut
    with overlapping(model):
        found = trainer.predict(data)
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-4, atol=1e-5)


class Contrastive(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.log({"rows": len(inputs["labels"])})
        return scores(model, inputs).log_softmax(0)[0]


@pytest.mark.parametrize("window", [4, 1])
def test_a_loss_that_compares_rows_and_logs(compare, accelerators, window):
    settings = {**WINDOW, "per_device_train_batch_size": 4, "gradient_accumulation_steps": window}
    compare(Contrastive, accelerators, settings, data=texts()[:16])


@pytest.mark.usefixtures("virtual")  # a real card's workspaces would swamp these few bytes
def test_a_window_holds_the_activations_of_a_few_batches_only(arguments, accelerators):
    def peak(window):
        model, data = tiny.llama(), rows_of(tiny.texts(rows=window, length=64))
        settings = {**ONE_ROW, "gradient_accumulation_steps": window, "max_steps": 1}
        trainer = hf.Trainer(model, arguments(accelerators[0], **settings), train_dataset=data)
        attach(trainer, accelerators)
        before = torch.accelerator.memory_allocated(1)
        torch.accelerator.reset_peak_memory_stats(1)
        trainer.train()
        return torch.accelerator.max_memory_allocated(1) - before

    assert peak(24) < 1.3 * peak(6)


class KeepsState(hf.Trainer):
    """Each method leaves something on the trainer that only its own batch may read."""

    seen = 0

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.factor = 1 + int(inputs["input_ids"][0, 0]) % 3
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.mask = inputs["input_ids"][:, 0] % 2
        loss = (scores(model, inputs) * (1 + self.mask)).mean()
        self.seen += len(self.mask)
        return loss * self.factor / (10 + self.seen)


def test_what_a_batch_leaves_on_the_trainer_stays_its_own(compare, accelerators):
    stock, ours = compare(KeepsState, accelerators)
    assert ours.seen == stock.seen == 17


class ReadsTheLoss(hf.Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        self.log({"seen": loss.item()})
        return loss


class ClipsEachBatch(hf.Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return loss


class AddsATerm(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs)).square() / 10
        self.accelerator.backward(loss)
        return loss.detach()


class Perturbs(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.lm_head.weight.data[5] += (shift := float(inputs["input_ids"][0, 0]) / 100)
        loss = super().training_step(model, inputs, num_items_in_batch)
        model.lm_head.weight.data[5] -= shift
        return loss


class SwitchesForTheLoss(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs, norm = self._prepare_inputs(inputs), model.model.norm
        norm.variance_epsilon, before = 0.5, norm.variance_epsilon
        loss = self.compute_loss(model, inputs)
        norm.variance_epsilon = before
        self.accelerator.backward(loss)
        return loss.detach()


class SetsTheModelForEachBatch(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.model.norm.variance_epsilon = 1 + int(inputs["input_ids"][0, 0])
        return super().training_step(model, inputs, num_items_in_batch)


class ReadsWhatTheLossLeft(hf.Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        self.report()
        return loss

    def report(self):
        self.log({"part": self.part})

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.part = (loss := scores(model, inputs).mean()).item()
        return loss / 10


@pytest.mark.parametrize(
    "kind",
    [
        ReadsTheLoss,
        ClipsEachBatch,
        AddsATerm,
        Perturbs,
        SwitchesForTheLoss,
        SetsTheModelForEachBatch,
        ReadsWhatTheLossLeft,
    ],
)
def test_a_training_step_that_could_tell_is_right_and_says_so(compare, accelerators, kind):
    warnings.filterwarnings("ignore", "Every step lets")
    with pytest.warns(UserWarning, match=f"{kind.__name__}.training_step .* do not all overlap"):
        compare(kind, accelerators if kind is AddsATerm else CPU, overlaps=False)


class ActsAtTheEnd(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        loss /= 8
        (2 * loss).backward()
        if self.accelerator.sync_gradients:
            model.lm_head.weight.grad.zero_()
        return loss.detach()


def test_a_training_step_that_scales_its_loss_and_waits_for_the_window_overlaps(compare):
    compare(ActsAtTheEnd, settings=ONE_ROW)


def test_a_change_from_batch_to_batch_that_begins_late_is_refused(arguments):
    class Alternates(hf.Trainer):
        def training_step(self, model, *args):
            model.model.norm.variance_epsilon += self.state.global_step
            return super().training_step(model, *args)

    trainer = attach(Alternates(tiny.llama(), arguments(CPU[0], **WINDOW), train_dataset=texts()), CPU)
    with pytest.raises(RuntimeError, match=r"within an accumulation window.*parallelize"):
        trainer.train()


@pytest.mark.parametrize("hooked", ["model", "teacher"])
def test_features_that_a_hook_leaves_on_the_trainer_stay_with_their_batch(compare, hooked):
    teacher = tiny.llama().requires_grad_(False)

    class Distils(hf.Trainer):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.teacher, self.features = copy.deepcopy(teacher), {}
            layer = getattr(self, hooked).model.layers[0]
            layer.register_forward_hook(lambda module, args, output: self.features.update(first=output))

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(**inputs).logits
            return (logits - self.teacher(**inputs).logits).square().mean() + self.features[
                "first"
            ].mean() * logits.mean()

    with pytest.warns(UserWarning, match="changes features.* one at a time"):
        compare(Distils, CPU * 2, ONE_ROW, overlaps=False)


def test_a_batch_with_nothing_to_score_is_logged_as_the_stock_trainer_logs_it(compare):
    data = texts()[:12]
    data[2]["labels"].fill_(-100)
    compare(settings=ONE_ROW, model=tiny.t5(), data=data)


def test_a_subclass_of_pipeline_trainer_finds_each_batch_done(arguments):
    class Alternates(PipelineTrainer):
        def training_step(self, model, *args):
            model.model.norm.variance_epsilon += self.state.global_step
            return super().training_step(model, *args)

    pipe = Pipeline(tiny.llama(), CPU, chunks=1)
    with warnings.catch_warnings(action="ignore"):
        assert Alternates(pipe, arguments(CPU[0], **ONE_ROW), train_dataset=texts()).train().global_step == 3


def test_a_failed_window_leaves_nothing_for_the_next_run(compare):
    def prepare(trainer):
        def fail(module, args, output):
            raise MemoryError

        hook = attach(trainer, CPU).model.lm_head.register_forward_hook(fail)
        with pytest.raises(MemoryError):
            trainer.train()
        hook.remove()
        trainer.current_flos = 0
        return trainer

    compare(prepare=prepare)


def test_a_loss_that_is_assigned_afterwards_overlaps_too(arguments):
    model, rows = tiny.llama(), []
    trainer = attach(hf.Trainer(model, arguments(CPU[0], **WINDOW), train_dataset=texts()), CPU)

    def compute_loss(self, model, inputs, num_items_in_batch):
        rows.append(len(inputs["labels"]))
        return scores(model, inputs).mean()

    trainer.compute_loss = MethodType(compute_loss, trainer)
    with overlapping(model, backward=True):
        trainer.train()
    assert sum(rows) == 17


def test_batch_norm_sees_each_batch_as_the_stock_trainer_shows_it(compare):
    warnings.filterwarnings("ignore", "Worker 0")
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4], depths=[2, 2], layer_type="basic")
    data = rows_of({"pixel_values": torch.randn(16, 3, 16, 16), "labels": torch.randint(2, (16,))})
    settings = {**WINDOW, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    stock, ours = compare(settings=settings, model=hf.ResNetForImageClassification(config), data=data)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("name", test_batches.MODELS)
@pytest.mark.parametrize(
    "settings", [ONE_ROW, {"per_device_train_batch_size": 8}], ids=["one row", "one batch"]
)
def test_rows_with_none_one_or_several_images(compare, accelerators, name, settings):
    build, batch = test_batches.MODELS[name]

    def collate(rows):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(rows[0]["number"])
            made = batch([1, *(row["images"] for row in rows)][any(row["images"] for row in rows) :])
        if any(row["images"] for row in rows):
            return made
        ids = made["input_ids"][1:] % test_batches.IMAGE
        return {"input_ids": ids, "labels": ids}

    data = [{"images": count, "number": number} for number, count in enumerate(test_batches.COUNTS[0])]
    settings = {**settings, "remove_unused_columns": False, "train_sampling_strategy": "sequential"}
    compare(hf.Trainer, accelerators[:2], settings, build(), data, data_collator=collate)


def test_seq2seq_predicts_with_generate(compare, accelerators):
    settings = {**WINDOW, "predict_with_generate": True, "generation_max_length": 4}
    options = {"config": hf.Seq2SeqTrainingArguments, "compute_metrics": score}
    stock, ours = compare(hf.Seq2SeqTrainer, accelerators, settings, tiny.t5(), **options)
    expected, found = stock.predict(data := texts()), ours.predict(data)
    assert found.predictions.tolist() == expected.predictions.tolist()
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


def test_pipeline_trainer_mixes_with_other_trainers_and_overlaps_single_rows(arguments):
    class Mixed(PipelineTrainer, hf.Seq2SeqTrainer):
        pass

    model, data, settings = tiny.t5(), texts(), {**ONE_ROW, "predict_with_generate": True}
    start, args = weights(model), arguments(CPU[0], hf.Seq2SeqTrainingArguments, **settings)
    stock = hf.Seq2SeqTrainer(copy.deepcopy(model), args, train_dataset=data)
    ours = Mixed(Pipeline(model, CPU), args, train_dataset=data)
    stock.train()
    with overlapping(model, backward=True):
        ours.train()
    assert_same_run(ours, stock, start)
    assert (ours.predict(data[:2], max_length=3)[0] == stock.predict(data[:2], max_length=3)[0]).all()


def test_a_collator_may_cut_its_batches(compare):
    def prepare(trainer):
        trainer.data_collator = lambda rows: Chunks(hf.default_data_collator([row]) for row in rows)
        return attach(trainer, CPU)

    settings = {"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 2}
    compare(settings=settings, prepare=prepare)


@pytest.mark.parametrize("how", ["dispatched", "loaded", "loaded and dropped", "parallelized"])
@pytest.mark.distinct_devices(2)
def test_a_placed_model_stays_where_it_is(arguments, accelerators, tmp_path, how):
    plain, devices, data = tiny.llama(), accelerators[1:3], texts()
    model, start, pipe = copy.deepcopy(plain), weights(plain), None
    if how == "dispatched":
        last = {f"model.layers.{index}": devices[index > 0] for index in range(4)} | {
            "model.norm": devices[1]
        }
        first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], devices[0])
        dispatch_model(model, {**first, **last, "lm_head": devices[1]})
    elif how == "parallelized":
        pipe = Pipeline.of(parallelize(model, devices))
    else:
        model.save_pretrained(tmp_path / "model")
        model = (pipe := load(tmp_path / "model", devices, use_kernels=False)).model
        pipe = pipe if how == "loaded" else None
    homes = [parameter.device for parameter in model.parameters()]
    stock = hf.Trainer(plain, arguments(CPU[0], **ONE_ROW), train_dataset=data)
    stock.train()
    ours = attach(hf.Trainer(model, arguments(accelerators[0], **ONE_ROW), train_dataset=data))
    with overlapping(model, backward=True):
        ours.train()
    assert_same_run(ours, stock, start)
    assert [parameter.device for parameter in model.parameters()] == homes
    assert pipe in (None, Pipeline.of(model))


@pytest.mark.parametrize("settings", [ONE_ROW, {"max_steps": 3}], ids=["one row", "one batch"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(arguments, accelerators, tmp_path, settings):
    model, data = tiny.gpt2(dropout=0.2), texts()
    settings = {**settings, "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}

    def train(**options):
        trainer = hf.Trainer(copy.deepcopy(model), arguments(accelerators[0], **settings), train_dataset=data)
        attach(trainer, accelerators, chunks=3).train(**options)
        return weights(trainer.model)

    unbroken = train()
    torch.testing.assert_close(
        train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), unbroken, rtol=0, atol=0
    )


def test_a_scaler_scales_the_whole_window(arguments, accelerators):
    model, data = tiny.llama(), texts()
    start, args = weights(model), arguments(accelerators[0], **ONE_ROW, fp16=True)
    stock = hf.Trainer(copy.deepcopy(model), args, train_dataset=data)
    ours = attach(hf.Trainer(model, args, train_dataset=data), accelerators)
    stock.train()
    with overlapping(model, backward=True):
        ours.train()
    assert_same_run(ours, stock, start, tolerance=2e-3)


def test_attaching_again_replaces_the_first_and_several_gpus_do_not_multiply_the_batch(compare):
    def prepare(trainer):
        trainer.args._n_gpu = 4  # as transformers counts them
        trainer._train_batch_size = trainer.args.train_batch_size
        with warnings.catch_warnings(action="error"):
            return attach(attach(trainer, CPU * 2), CPU)

    _, ours = compare(prepare=prepare)
    assert len(Pipeline.of(ours.model).plan.devices) == 2 and ours.model_wrapped is ours.model


def test_what_is_no_trainer_or_would_undo_the_pipeline_is_refused(arguments):
    with pytest.raises(TypeError, match="parallelize"):
        attach(tiny.llama())
    with pytest.raises(ValueError, match="model_init"):
        attach(hf.Trainer(args=arguments(CPU[0]), model_init=lambda: tiny.llama()))
    with pytest.raises(ValueError, match="bf16_full_eval"):
        attach(hf.Trainer(tiny.llama(), arguments(CPU[0], bf16_full_eval=True)))


def test_the_options_of_load_outlive_its_pipeline(arguments, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "model")
    model = load(tmp_path / "model", ["cpu"] * 2, recompute=2, chunks=3, schedule="interleaved").model
    gc.collect()
    plan = Pipeline.of(attach(hf.Trainer(model, arguments(torch.device("cpu")))).model).plan
    assert (plan.chunks, len(plan.recomputed), len(plan.devices), len(plan.stages)) == (3, 2, 2, 4)
