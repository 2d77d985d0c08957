"""`PipelineTrainer` ends with the weights and metrics of the stock `Trainer`."""

import copy
import pickle
from queue import SimpleQueue

import peft
import pytest
import torch
import transformers as hf
from torch.nn import functional

from pipehelper import Pipeline
from pipehelper.integrations.transformers import PipelineTrainer
from tests import versions
from tests.integrations import tiny
from tests.integrations.trainers import classes, logged, rows_of, texts, weights

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]
CPU = [torch.device("cpu")] * 2


@pytest.fixture
def compare(arguments):
    """Train with both trainers, compare every weight and logged loss, and return the two."""

    def run(model, data, devices, settings=None, mixin=object, tolerance=1e-5, weight=None, **options):
        start, placed = weights(model), copy.deepcopy(model)
        options = {"train_dataset": data, "eval_dataset": data, **options}
        bases = () if mixin is object else (mixin,)
        stock = type("Stock", (*bases, hf.Trainer), {})(
            model, arguments(devices[0], **settings or {}), **options
        )
        stock.train()
        pipe = Pipeline(placed, devices, chunks=3, timeout=60)
        homes = [parameter.device for parameter in placed.parameters()]
        ours = type("Ours", (*bases, PipelineTrainer), {})(
            pipeline=pipe, args=arguments(devices[0], **settings or {}), weight=weight, **options
        )
        ours.train()

        assert [parameter.device for parameter in placed.parameters()] == homes
        assert max((weights(model)[name] - start[name]).abs().max() for name in start) > 10 * tolerance
        torch.testing.assert_close(weights(placed), weights(model), rtol=0, atol=tolerance)
        names = "loss", "grad_norm", "eval_loss", "eval_score"
        assert logged(ours, *names) == pytest.approx(logged(stock, *names), rel=20 * tolerance)
        return stock, ours

    return run


def score(prediction):
    return {"score": float(abs(prediction.predictions).mean() + prediction.label_ids.max())}


@pytest.mark.parametrize(
    ("build", "data", "smoothing"),
    [
        (tiny.llama, texts, 0),
        (tiny.llama, texts, 0.1),
        (tiny.gpt2, texts, 0),
        (tiny.t5, texts, 0),
        (tiny.bert, classes, 0),
        (tiny.bert, classes, 0.1),
    ],
)
def test_accumulation_label_smoothing_and_evaluation(compare, accelerators, build, data, smoothing):
    model, rows = build(), data()
    settings = {"label_smoothing_factor": smoothing, "eval_strategy": "steps", "eval_steps": 2}
    _, ours = compare(model, rows, accelerators if smoothing else CPU, settings)
    assert len(logged(ours, "eval_loss")) == 1


def test_clipping_and_adam(compare, accelerators):
    settings = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.01, "max_grad_norm": 0.5}
    compare(tiny.llama(), texts(), accelerators, {**settings, "weight_decay": 0.1})


def test_chunks_overlap_in_training_and_evaluation(arguments):
    model, rows = tiny.llama(), []
    overlapping = tiny.overlap_check(model.model.layers)
    model.lm_head.register_forward_hook(lambda module, args, output: rows.append(len(output)))
    pipe = Pipeline(model, CPU, chunks=3)
    trainer = PipelineTrainer(pipe, arguments(CPU[0], max_steps=1), train_dataset=texts()[:7])
    for run, sizes in [(trainer.train, [3, 2, 2]), (lambda: trainer.evaluate(texts()[:6]), [2, 2, 2])]:
        run()
        rows.clear()
        with overlapping():
            run()
        assert rows == sizes


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_model_that_takes_no_count(compare, smoothing):
    model = tiny.llama()
    model.accepts_loss_kwargs = False
    compare(model, texts(), CPU, {"label_smoothing_factor": smoothing})


def test_an_auxiliary_loss_is_not_multiplied_by_the_chunks(compare):
    def loss(outputs, labels, num_items_in_batch):
        return summed(outputs, labels) / num_items_in_batch + outputs.logits.square().mean()

    compare(tiny.llama(), texts(), CPU, compute_loss_func=loss)


def summed(outputs, labels, reduction="sum"):
    return functional.cross_entropy(
        outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction=reduction
    )


LOSSES = {
    "counted": lambda outputs, labels, num_items_in_batch: summed(outputs, labels) / num_items_in_batch,
    "mean": lambda outputs, labels, num_items_in_batch: summed(outputs, labels, "mean"),
    "sum": lambda outputs, labels, num_items_in_batch: summed(outputs, labels) / 20,
}


@pytest.mark.parametrize("kind", LOSSES)
def test_compute_loss_func(compare, accelerators, kind):
    settings = {"eval_strategy": "steps", "eval_steps": 2}
    devices = accelerators if kind == "counted" else CPU
    compare(tiny.llama(), texts(), devices, settings, compute_loss_func=LOSSES[kind], compute_metrics=score)


def test_a_loss_that_compares_rows_runs_whole_and_says_so(compare):
    def contrastive(outputs, labels, num_items_in_batch):
        first, second = outputs.logits[:, 0], outputs.logits[:, 1]
        return functional.cross_entropy(first @ second.T / 40, torch.arange(len(first)))

    with pytest.warns(UserWarning, match="neither a mean nor a sum"):
        compare(tiny.llama(), texts(), CPU, compute_loss_func=contrastive)


class PerSequence:
    """Each sequence counts the same, however many of its tokens are scored."""

    def scores(self, model, inputs):
        labels = inputs["labels"][:, 1:]
        logits = model(input_ids=inputs["input_ids"]).logits[:, :-1].transpose(1, 2)
        return functional.cross_entropy(logits, labels, reduction="none").sum(1) / (labels >= 0).sum(1)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.scores(model, inputs).mean()


class Preference(PerSequence):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.log({"rows": len(inputs["labels"])})
        scores, half = self.scores(model, inputs), len(inputs["labels"]) // 2
        return scores.sum() / num_items_in_batch + functional.softplus(scores[:half] - scores[-half:]).mean()


def test_a_mean_for_each_sequence(compare, accelerators):
    _, ours = compare(tiny.llama(), texts(), accelerators, mixin=PerSequence)
    assert not ours.pipeline.fallbacks


def test_a_preference_term_is_taken_whole_and_logged_once(compare, accelerators):
    with pytest.warns(UserWarning, match="only the calls of the model"):
        stock, ours = compare(tiny.llama(), texts(), accelerators, mixin=Preference)
    assert logged(ours, "rows") == logged(stock, "rows")


def test_without_the_check_the_loss_is_called_once_for_each_chunk(arguments):
    rows = SimpleQueue()

    def loss(outputs, labels, num_items_in_batch):
        rows.put(len(labels))
        return LOSSES["counted"](outputs, labels, num_items_in_batch)

    pipe, args = Pipeline(tiny.llama(), CPU, chunks=3), arguments(CPU[0], max_steps=1)
    PipelineTrainer(pipe, args, train_dataset=texts()[:7], compute_loss_func=loss, check=False).train()
    assert rows.qsize() == 3


def test_a_classifier_that_learns_its_problem_type_from_the_first_batch(compare, accelerators):
    compare(tiny.llama(hf.LlamaForSequenceClassification), classes(), accelerators)


def test_a_model_whose_own_loss_is_a_sum(compare):
    layers = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 4}
    drops = [f"{name}_dropout" for name in ("hidden", "activation", "attention", "final")]
    config = hf.Wav2Vec2Config(
        **tiny.SIZES, **layers, **dict.fromkeys([*drops, "layerdrop", "mask_time_prob"], 0.0), vocab_size=5
    )
    data = rows_of({"input_values": torch.randn(14, 20), "labels": torch.randint(1, 5, (14, 3))})
    compare(hf.Wav2Vec2ForCTC(config), data, CPU, {"learning_rate": 1e-3})


def test_a_flattening_collator_makes_one_chunk(compare):
    data = [{"input_ids": row["input_ids"][row["attention_mask"] == 1].tolist()} for row in texts()]
    compare(
        tiny.llama(), data, CPU, data_collator=hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    )


def test_a_subclass_with_class_weights(compare, accelerators):
    class_weights = torch.tensor([1.0, 5.0])

    class Weighted:
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            return functional.cross_entropy(logits, labels, class_weights.to(logits.device))

    def weight(chunk):
        return class_weights[chunk["labels"].cpu()].sum()

    compare(tiny.bert(), classes(), accelerators, mixin=Weighted, weight=weight)


@pytest.mark.parametrize(
    ("precision", "on", "smoothing"), [("bf16", "cpu", 0.1), ("bf16", "devices", 0), ("fp16", "devices", 0.1)]
)
def test_mixed_precision(compare, accelerators, precision, on, smoothing):
    model, seen = tiny.llama(), set()
    model.lm_head.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    settings = {
        precision: True,
        "label_smoothing_factor": smoothing,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    devices = CPU if on == "cpu" else accelerators
    stock, ours = compare(model, texts(), devices, settings, tolerance=3e-3, compute_metrics=score)
    assert seen == {torch.bfloat16 if precision == "bf16" else torch.float16}
    if precision == "fp16":
        assert ours.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale() > 1


def test_the_loss_is_computed_in_float32_and_the_model_is_left_unwrapped(arguments):
    seen = set()

    def loss(outputs, labels, num_items_in_batch):
        seen.add((outputs.logits.dtype, torch.is_autocast_enabled("cpu")))
        return summed(outputs, labels, "mean")

    pipe = Pipeline(tiny.llama(), CPU, chunks=2)
    forward = pipe.model.forward
    args = arguments(CPU[0], bf16=True, max_steps=1)
    PipelineTrainer(pipe, args, train_dataset=texts(), compute_loss_func=loss).train()
    assert seen == {(torch.float32, False)}
    assert pipe.model.forward is forward
    assert pickle.loads(pickle.dumps(pipe.model))(**tiny.prompts()).logits.dtype == torch.float32


def test_an_overflow_skips_the_step(arguments, accelerators):
    pipe = Pipeline(tiny.llama(), accelerators, chunks=2)
    trainer = PipelineTrainer(pipe, arguments(accelerators[0], fp16=True, max_steps=1), train_dataset=texts())
    trainer.accelerator.scaler = torch.amp.GradScaler(accelerators[0].type, init_scale=2.0**40)
    before = weights(pipe.model)
    trainer.train()
    torch.testing.assert_close(weights(pipe.model), before, rtol=0, atol=0)
    assert trainer.accelerator.scaler.get_scale() == 2.0**39


@pytest.mark.parametrize("labels", ["all", "some", "none"])
def test_predictions(arguments, accelerators, labels):
    model = tiny.bert(hf.BertForTokenClassification, num_labels=tiny.VOCABULARY)
    batch = tiny.texts(rows=12)
    if labels == "some":
        batch["labels"][:5] = -100  # a whole chunk
    elif labels == "none":
        del batch["labels"]
    expected = hf.Trainer(copy.deepcopy(model), arguments(CPU[0])).predict(rows_of(batch))
    pipe = Pipeline(model, accelerators, chunks=3)
    found = PipelineTrainer(pipe, arguments(accelerators[0])).predict(rows_of(batch))
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-4, atol=1e-5)
    assert found.metrics.get("test_loss", 0) == pytest.approx(expected.metrics.get("test_loss", 0), rel=1e-5)


def with_lora(model):
    config = peft.LoraConfig(r=2, lora_dropout=0.2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["all weights", "LoRA"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(arguments, accelerators, tmp_path, adapt):
    model, data = adapt(tiny.gpt2(dropout=0.2)), texts()
    settings = {"max_steps": 3, "optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}

    def train(devices, **options):
        pipe = Pipeline(copy.deepcopy(model), devices, chunks=2, timeout=60)
        PipelineTrainer(pipe, arguments(devices[0], **settings), train_dataset=data).train(**options)
        return weights(pipe.model)

    unbroken = train(accelerators)
    resumed = train(accelerators, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_the_stock_trainers_checkpoint_resumes_and_the_best_model_is_loaded(
    arguments, accelerators, tmp_path
):
    model, data = tiny.llama(), texts()
    settings = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.01, "max_steps": 3}
    settings |= {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": True}

    def options(scores):
        scores = iter(scores)
        return {
            "train_dataset": data,
            "eval_dataset": data[:4],
            "compute_metrics": lambda _: {"score": next(scores)},
        }

    pipe = Pipeline(copy.deepcopy(model), accelerators, chunks=2)
    hf.Trainer(model, arguments(CPU[0], **settings), **options([1, 3, 2])).train()
    ours = PipelineTrainer(pipe, arguments(accelerators[0], **settings), **options([3, 2]))
    ours.train(str(tmp_path / "checkpoint-1"))
    assert ours.state.best_model_checkpoint.endswith("checkpoint-2")
    torch.testing.assert_close(weights(pipe.model), weights(model), rtol=0, atol=1e-5)


def test_the_trainers_own_activation_checkpointing(compare, accelerators):
    compare(tiny.llama(), texts(), accelerators, {versions.CHECKPOINTING: True})


def test_several_gpus_neither_multiply_the_batch_nor_bring_in_data_parallel(arguments):
    args = arguments(CPU[0])
    args._n_gpu = 4  # as transformers counts them
    trainer = PipelineTrainer(Pipeline(tiny.llama(), CPU), args, train_dataset=texts())
    trainer.train()
    assert trainer.state.train_batch_size == 7
    assert trainer.model_wrapped is trainer.pipeline.model


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"torch_compile": True}, {}, "layer.compile"),
        ({"bf16_full_eval": True}, {}, "bf16_full_eval.*one device"),
        ({"optim": "lomo"}, {}, "during the backward pass"),
        ({}, {"model": torch.nn.Identity()}, "pipeline.model"),
        ({}, {"model_init": tiny.llama}, "model_init"),
    ],
)
def test_what_would_undo_the_pipeline_is_refused(arguments, settings, options, message):
    with pytest.raises(ValueError, match=message):
        PipelineTrainer(Pipeline(tiny.llama(), CPU), arguments(CPU[0], **settings), **options)


def test_a_model_in_place_of_the_pipeline_is_refused(arguments):
    with pytest.raises(TypeError, match=r"Pipeline\(model\)"):
        PipelineTrainer(tiny.llama(), arguments(CPU[0]))


def test_replicas_are_refused(arguments):
    args, distributed = arguments(CPU[0]), torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="without process_group"):
            PipelineTrainer(Pipeline(tiny.llama(), CPU, process_group=distributed.group.WORLD), args)
    finally:
        distributed.destroy_process_group()
