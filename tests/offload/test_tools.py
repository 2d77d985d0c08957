"""Streaming under transformers, peft, TRL and diffusers, and of really quantised weights."""

import copy

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline, load_checkpoint, parallelize, save_checkpoint
from pipehelper.integrations.transformers import attach, load
from tests import versions
from tests.integrations import quantised, tiny
from tests.integrations.trainers import assert_same_run, texts, weights
from tests.offload.tools import allocated, room_for, size_of, streamed_weights, streaming, uploaded
from tests.overlap import overlapping
from tests.slices.tools import chunks_run, rows
from tests.support import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WIDE = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.02}


def llama():
    return tiny.llama(num_hidden_layers=6, hidden_size=64, intermediate_size=128, initializer_range=0.05)


def adapted(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=1, target_modules="all-linear", init_lora_weights=False)
    )


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("line", ["Pipeline", "parallelize"])
def test_generate(accelerators, virtual, line, count):
    model, prompts = llama().eval(), tiny.prompts(3)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = model.generate(**prompts, **options)
    if line == "Pipeline":
        caller = streaming(model, accelerators[:count])
    else:
        caller = parallelize(model, accelerators[:count], **room_for(2, model))
    with virtual.trace() as log:
        assert torch.equal(caller.generate(**prompts, **options), expected)
    assert 0 < uploaded(log) < 4.5 * sum(weight.nbytes for weight in streamed_weights(Pipeline.of(model)))


@pytest.mark.parametrize("count", [1, 2])
def test_slices(accelerators, virtual, count):
    model, batch, options = llama(), rows(), {"max_new_tokens": 2, "do_sample": False}
    reference = copy.deepcopy(model)
    reference(**batch).loss.backward()
    pipe = streaming(model, accelerators[:count], slices=4)
    for _ in range(2):
        model.zero_grad()
        with chunks_run(pipe, 4), virtual.trace() as log:
            pipe.forward_backward(batch)
        assert_same_gradients(model, reference)
    assert uploaded(log) < 2 * size_of(model) + 6 * 50 * 64 * 4
    with chunks_run(pipe, 4):
        generated = pipe.generate(batch["input_ids"], **options)
    assert torch.equal(generated, reference.generate(batch["input_ids"], **options))


@pytest.mark.parametrize("method", quantised.METHODS)
@torch.compiler.set_stance("force_eager")  # the portable kernels of bitsandbytes are compiled for each shape
def test_qlora(tmp_path, accelerators, method):
    llama().save_pretrained(tmp_path)
    device, batch = accelerators[0], tiny.texts()
    (quantised_model := quantised.on_one_device(tmp_path, method, device)).save_pretrained(tmp_path / "saved")
    reference, room = adapted(quantised_model), room_for(5, quantised_model)
    for half in (slice(4), slice(4, None)):  # an 8-bit layer finds its outliers in each chunk
        piece = {name: x[half].to(device) for name, x in batch.items()}
        share = (piece["labels"][:, 1:] >= 0).sum() / (batch["labels"][:, 1:] >= 0).sum().item()
        (reference(**piece).loss * share).backward()
    model = adapted(load(tmp_path / "saved", [device], offload=True, memory=size_of(quantised_model)).model)
    pipe = Pipeline(model, [device], chunks=2, **room)
    assert len(pipe.plan.streamed) > 2
    for _ in range(2):
        model.zero_grad()
        pipe.forward_backward(batch)
        assert_same_gradients(model, reference)


def compare(build, devices):
    stock = build()
    start = weights(stock.model)
    stock.train()
    ours = build()
    attach(ours, devices, **room_for(2, ours.model))
    assert Pipeline.of(ours.model).plan.streamed
    with (
        overlapping(ours.model, backward=True) if len(devices) > 1 else chunks_run(Pipeline.of(ours.model), 2)
    ):
        ours.train()
    assert_same_run(ours, stock, start, 1e-4)
    return ours


@pytest.mark.parametrize("count", [1, 2])
def test_a_trainer_clips_saves_and_resumes(arguments, accelerators, tmp_path, count):
    def build():
        settings = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 0.01}
        saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
        args = arguments(accelerators[0], max_grad_norm=0.1, **settings, **saving)
        return hf.Trainer(copy.deepcopy(model), args, train_dataset=data, eval_dataset=data[:4])

    model, data = llama(), texts()
    ours = compare(build, accelerators[:count])
    resumed = attach(build(), accelerators[:count], **room_for(2, model))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(weights(resumed.model), weights(ours.model))


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_with_lora_and_checkpointing(arguments, accelerators, kind):
    trl, peft, datasets = map(pytest.importorskip, ["trl", "peft", "datasets"])

    def build():
        torch.manual_seed(1)
        settings = {"per_device_train_batch_size": 1, "bf16": False, versions.CHECKPOINTING: True}
        return getattr(trl, f"{kind}Trainer")(
            copy.deepcopy(model),
            args=arguments(accelerators[0], getattr(trl, f"{kind}Config"), **settings),
            train_dataset=data,
            processing_class=tiny.tokenizer(),
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False),
        )

    model, words = llama(), [" ".join(tiny.WORDS[start : start + 4]) + " " for start in range(8)]
    columns = (
        {"text": words} if kind == "SFT" else {"prompt": words, "chosen": words[::-1], "rejected": words}
    )
    data = datasets.Dataset.from_dict(columns)
    compare(build, accelerators[: 1 if kind == "SFT" else 2])


def test_attach_keeps_streaming_and_streams_a_reference_model_too(arguments, accelerators):
    def build(model):
        trainer = hf.Trainer(model, arguments(accelerators[0]), train_dataset=texts())
        trainer.ref_model = llama().eval()
        return trainer

    first = streaming(model := llama(), accelerators[:1])
    trainer = attach(build(model), chunks=2)
    assert Pipeline.of(model) is not first and Pipeline.of(model).plan.streamed
    assert len(Pipeline.of(trainer.ref_model).plan.streamed) > 2


def test_one_upload_serves_a_window_of_batches_that_could_be_cut(arguments, accelerators, virtual):
    args, model = arguments(accelerators[0], max_steps=1), llama()
    trainer = hf.Trainer(model, args, train_dataset=texts())
    attach(trainer, accelerators[:2], chunks=4, **room_for(2, model)).train()
    with virtual.trace() as log:
        trainer.train()
    assert uploaded(log) < 2.5 * size_of(model)


def test_the_check_and_adam_stay_within_the_devices(accelerators, virtual):
    model, batch, devices = tiny.llama(**WIDE, use_cache=False), tiny.texts(8, 8), accelerators[:2]
    reference, capacity = copy.deepcopy(model), size_of(model) * 3 // 4
    for device, taken in zip(devices, allocated(devices), strict=True):
        virtual.set_capacity(device, taken + capacity)
    parallelize(model, devices, offload=True, memory=capacity, example=batch, chunks=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    reference(**batch).loss.backward()
    for _ in range(2):
        optimizer.zero_grad()
        with chunks_run(Pipeline.of(model), 4):
            model(**batch).loss.backward()
        assert_same_gradients(model, reference)
        optimizer.step()


def test_sampling_with_flux(accelerators):
    from tests.integrations import tiny_diffusers

    def sample(model):
        noise = torch.Generator().manual_seed(0)
        options = {"height": 4, "width": 4, "num_inference_steps": 3, "output_type": "latent"}
        return tiny_diffusers.flux_pipeline(model)(**prompts, generator=noise, **options).images

    model, prompts = tiny_diffusers.flux(num_single_layers=8).eval(), tiny_diffusers.texts(2)
    expected = sample(copy.deepcopy(model))
    parallelize(model, accelerators[:1], offload=True, memory=size_of(model), optimizer="none")
    assert Pipeline.of(model).plan.streamed
    torch.testing.assert_close(sample(model), expected, check_device=False)


def test_a_checkpoint_resumes_on_another_plan(accelerators, tmp_path):
    def train(pipe, optimizer, batch):
        pipe.forward_backward(batch), optimizer.step(), optimizer.zero_grad()

    batches, pipes = [tiny.texts() for _ in range(2)], [streaming(llama(), accelerators[:n]) for n in (1, 2)]
    runs = [(pipe, torch.optim.AdamW(pipe.model.parameters(), 0.01, eps=0.01)) for pipe in pipes]
    train(*runs[0], batches[0])
    save_checkpoint(tmp_path / "run.pt", model=pipes[0].model, optimizer=runs[0][1])
    load_checkpoint(tmp_path / "run.pt", model=pipes[1].model, optimizer=runs[1][1])
    for run in runs:
        train(*run, batches[1])
    torch.testing.assert_close(weights(pipes[1].model), weights(pipes[0].model))
