"""Models that are larger than their devices, as the loaders of Hugging Face and accelerate leave them."""

import copy
import gc

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline, parallelize
from pipehelper.integrations.transformers import attach, load
from pipehelper.placement import make_plan, place, streamed_parameters
from pipehelper.placement.quantised import nbytes, plain_tensors
from tests.integrations import quantised
from tests.placement.models import llama, tokens, where

accelerate = pytest.importorskip("accelerate")

CPU = torch.device("cpu")
LAYERS = 8


def build():
    return llama(hidden_size=64, intermediate_size=128, num_hidden_layers=LAYERS, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def size(model):
    return sum(map(nbytes, model.parameters()))


def streamed(pipe):
    return [weight for own in streamed_parameters(pipe.model, pipe.plan).values() for weight in own]


def cap(virtual, devices, room):
    gc.collect()
    for device in devices:
        virtual.set_capacity(device.index, torch.accelerator.memory_allocated(device) + room)


def assert_same_weights(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("method", "count"), [(None, 1), (None, 2), ("nested", 1), ("int8", 2), ("torchao", 1)]
)
def test_load_stays_within_the_devices(accelerators, virtual, folder, method, count):
    devices, options = (
        accelerators[:count],
        {"quantization_config": quantised.config(method)} if method else {},
    )
    reference = hf.AutoModelForCausalLM.from_pretrained(
        folder, device_map={"": "cpu"}, **copy.deepcopy(options)
    )
    cap(virtual, devices, int(size(reference) * (0.7 if count == 1 else 0.5)))
    pipe = load(folder, devices, offload=True, optimizer="none", **options)
    assert pipe.plan.streamed and "cpu" not in pipe.model.hf_device_map.values()
    assert not any(hasattr(module, "_hf_hook") for module in pipe.model.modules())
    on_host = {weight for weight in pipe.model.parameters() if weight.device == CPU}
    assert on_host == set(streamed(pipe))
    tensors = [plain for weight in on_host for plain in plain_tensors(weight)]
    assert {tensor.device for tensor in tensors} == {CPU}
    assert sum(t.nbytes for t in tensors if t.is_pinned()) > 0.9 * sum(t.nbytes for t in tensors)
    for ours, theirs in zip(pipe.model.parameters(), reference.parameters(), strict=True):
        assert type(ours) is type(theirs)
        if ours.device == CPU or method is None:  # another device's quantiser may round otherwise
            torch.testing.assert_close(plain_tensors(ours), plain_tensors(theirs), check_device=False)


def test_adapters_are_planned_for_after_a_quantised_load(accelerators, folder):
    peft = pytest.importorskip("peft")
    options = {"memory": "120KiB", "offload": True}
    model = load(folder, accelerators[:2], quantization_config=quantised.config("nf4"), **options).model
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj"]))
    pipe = Pipeline(model, **options)
    assert pipe.plan.devices == tuple(accelerators[:2]) and pipe.plan.streamed
    assert all(weight.device != CPU for weight in model.parameters() if weight.requires_grad)


def test_a_checkpoint_that_is_quantised_already_streams_and_is_saved_again(accelerators, folder, tmp_path):
    reference = quantised.on_one_device(folder, "nested", CPU)
    reference.save_pretrained(tmp_path / "first")
    pipe = load(tmp_path / "first", accelerators[:1], offload=True, memory="200KiB", optimizer="none")
    assert {plain.device for weight in streamed(pipe) for plain in plain_tensors(weight)} == {CPU}
    pipe.model.save_pretrained(tmp_path / "second", save_original_format=False)  # as any such model needs
    again = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "second", device_map={"": "cpu"})
    assert_same_weights(again, reference)


def test_load_refuses_before_it_reads_weights(accelerators, tmp_path):
    config, device = build().config, accelerators[0]
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"the host needs .* and has 10.0 KiB"):
        load(tmp_path, [device], offload=True, memory={device: "600KiB", "cpu": "10KiB"})
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="gptq has quantised cannot be streamed"):
        load(tmp_path, [device], offload=True, memory="120KiB")


def test_a_model_of_diffusers_loads_too(accelerators, virtual, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from pipehelper.integrations.diffusers import load

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_embeds_ada_norm": 4, "sample_size": 4}
    (reference := diffusers.DiTTransformer2DModel(num_layers=LAYERS, **sizes)).save_pretrained(tmp_path)
    cap(virtual, accelerators[:1], int(0.6 * size(reference)))
    pipe = load(tmp_path, accelerators[:1], offload=True, optimizer="none")
    assert streamed(pipe) and {weight.device for weight in streamed(pipe)} == {CPU}
    assert_same_weights(pipe.model, reference)


def device_map(device, last="cpu"):
    homes = {f"model.layers.{index}": str(device) if index < 2 else last for index in range(LAYERS)}
    return homes | dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], str(device)
    )


@pytest.mark.parametrize("how", ["device_map", "cpu_offload"])
def test_a_model_that_accelerate_has_offloaded_is_taken_over(accelerators, virtual, folder, how):
    device, reference = accelerators[0], hf.AutoModelForCausalLM.from_pretrained(folder)
    if how == "device_map":
        model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map(device))
    else:
        model = accelerate.cpu_offload(copy.deepcopy(reference), device)
    before, weight = where(model), model.model.layers[-1].mlp.up_proj.weight
    with pytest.raises(ValueError, match="Pass offload=True"):
        Pipeline(model, [device])

    options = {"offload": True, "memory": size(reference) // 2, "optimizer": "none"}
    plan = make_plan(model, accelerators[:2], example=tokens(2, 4), **options)
    with virtual.fail_allocation(1), pytest.raises(torch.OutOfMemoryError):
        place(model, plan)
    assert where(model) == before
    ids = tokens(2, 4)["input_ids"]
    torch.testing.assert_close(model(ids.to(device)).logits.cpu(), reference(ids).logits)

    weight = model.model.layers[-1].mlp.up_proj.weight  # accelerate makes new ones at each call
    pipe = Pipeline(model, accelerators[:2], **options)
    assert pipe.plan.streamed and not pipe.plan.dispatched
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[-1].mlp.up_proj.weight is weight
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())
    assert "cpu" not in getattr(model, "hf_device_map", {}).values()
    assert_same_weights(model, reference)
    with torch.no_grad():
        torch.testing.assert_close(pipe(ids).logits, reference(ids).logits)


def test_offloading_to_disk_is_refused(accelerators, tmp_path):
    model = accelerate.disk_offload(build(), tmp_path, accelerators[0])
    with pytest.raises(ValueError, match="to disk, and offload=True streams only from the host"):
        Pipeline(model, accelerators[:1], offload=True)


def test_parallelize_and_attach_pass_offload_on(accelerators, tmp_path):
    options = {"devices": accelerators[:1], "offload": True, "memory": "1.5MiB"}
    model = parallelize(build(), **options)
    before = where(model)
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, report_to=[]))
    assert Pipeline.of(model).plan.streamed and where(model) == before
    attach(trainer, **options)
    assert Pipeline.of(model).plan.streamed and where(model) == before
