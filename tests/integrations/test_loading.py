import gc
import sys

import pytest
import torch
import transformers

from pipehelper import Pipeline
from pipehelper.integrations._extras import require
from pipehelper.integrations.transformers import load
from pipehelper.placement import make_plan
from tests.placement.models import gpt2, llama, t5, tokens


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return model.eval()


def assert_trains_like(pipe, reference):
    batch = tokens()
    expected = reference(**batch).loss
    expected.backward()
    torch.testing.assert_close(pipe.forward_backward(batch).loss.cpu(), expected.detach())
    ours = {name: parameter.grad.cpu() for name, parameter in pipe.model.named_parameters()}
    torch.testing.assert_close(
        ours, {name: parameter.grad for name, parameter in reference.named_parameters()}
    )


def test_a_config_file_stands_for_its_folder(tmp_path):
    reference = saved(llama(), tmp_path)
    assert_trains_like(load(tmp_path / "config.json", ["cpu", "cpu"], chunks=2), reference)


@pytest.mark.parametrize("build", [llama, gpt2, t5])
def test_a_loaded_model_trains_like_the_saved_one(tmp_path, devices, build):
    reference = saved(build(), tmp_path, max_shard_size="50KB")
    with load(tmp_path, devices, chunks=2) as pipe:
        assert type(pipe.model) is type(reference) and not pipe.plan.dispatched
        assert [stage.device for stage in pipe.plan.stages] == devices
        assert_trains_like(pipe, reference)


@pytest.mark.parametrize(("tied", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
@pytest.mark.distinct_devices(4)
def test_no_device_holds_more_than_its_share_and_a_layer(tmp_path, accelerators, tied, dtype):
    saved(
        llama(hidden_size=128, intermediate_size=512, num_hidden_layers=8, tie_word_embeddings=tied), tmp_path
    )
    gc.collect()
    before = [torch.accelerator.memory_allocated(device) for device in accelerators]
    for device in accelerators:
        torch.accelerator.reset_peak_memory_stats(device)
    with load(tmp_path, accelerators, dtype=dtype) as pipe:
        assert pipe.model.dtype == dtype
        layer = sum(parameter.nbytes for parameter in pipe.model.model.layers[0].parameters())
        for device, start, share in zip(accelerators, before, pipe.plan.memory, strict=True):
            assert layer < torch.accelerator.max_memory_allocated(device) - start <= share.weights + layer


def test_options_reach_the_model_and_the_pipeline(tmp_path, accelerators):
    saved(gpt2(), tmp_path)
    classifier = transformers.AutoModelForSequenceClassification
    options = dict(num_labels=3, attn_implementation="eager", balance=[1, 3], schedule="1f1b", timeout=60)
    with load(str(tmp_path), accelerators[:2], model_class=classifier, **options) as pipe:
        head = pipe.model.score.weight
        assert head.shape[0] == 3 and head.device == accelerators[1] and head.isfinite().all()
        assert (pipe.plan.balance, pipe.plan.schedule) == ((1, 3), "1f1b")
    assert Pipeline(pipe.model, accelerators[2:]).plan.devices == tuple(accelerators[2:])


def test_a_cpu_worker_among_accelerators_is_no_offloading(tmp_path, accelerators):
    reference = saved(llama(), tmp_path)
    with load(tmp_path, [accelerators[0], "cpu"], chunks=2) as pipe:
        assert_trains_like(pipe, reference)


def test_refusals_come_before_the_weights_are_read(tmp_path):
    llama().config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not fit"):
        load(tmp_path, ["cpu"] * 2, memory="10KiB")
    with pytest.raises(ValueError, match="has 4 layers"):
        load(tmp_path, ["cpu"] * 2, balance=[1, 1])
    with pytest.raises(ValueError, match="in_flight must be"):
        load(tmp_path, ["cpu"] * 2, in_flight=0)
    with pytest.raises(ValueError, match="not device_map"):
        load(tmp_path, device_map="auto")
    with pytest.raises(OSError, match=r"model\.safetensors"):
        load(tmp_path, ["cpu"] * 2)


@pytest.mark.distinct_devices(2)
def test_a_dispatched_model_keeps_its_placement_and_trains(tmp_path, accelerators):
    reference = saved(gpt2(), tmp_path)
    first, second = map(str, accelerators[1:3])
    device_map = dict.fromkeys(["transformer.wte", "transformer.wpe", "transformer.h.0", "lm_head"], first)
    device_map |= dict.fromkeys(["transformer.ln_f", *(f"transformer.h.{i}" for i in (1, 2, 3))], second)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    Pipeline(model)
    with Pipeline(model, chunks=4) as pipe:  # as when a notebook's cell runs again
        assert pipe.plan.dispatched and pipe.plan.balance == (1, 3, 0)
        assert_trains_like(pipe, reference)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_weights_on_disk_are_refused(tmp_path):
    device_map = make_plan(saved(gpt2(), tmp_path), ["cpu"]).device_map | {"transformer.h.3": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    with pytest.raises(ValueError, match=r"offloaded transformer\.h\.3.* to disk"):
        Pipeline(model)


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ImportError, match=r'needs accelerate.*pip install "\.\[transformers\]"'):
        require("accelerate", "transformers")


@pytest.mark.hub
def test_a_model_from_the_hub(accelerators):
    name, ids = "distilbert/distilgpt2", torch.tensor([[15496, 11, 616, 1438], [464, 3139, 286, 4881]])
    with load(name, accelerators[:2], chunks=2) as pipe, torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name)(ids).logits
        assert pipe.plan.balance == (6, 0)
        torch.testing.assert_close(pipe(ids).logits.cpu(), expected, rtol=1e-4, atol=1e-3)


def test_the_norm_keeps_its_stage_when_a_change_of_mode_swaps_kernels(tmp_path):
    reference = saved(llama(), tmp_path)
    pipe = load(tmp_path, ["cpu"] * 2, chunks=2, balance=[reference.config.num_hidden_layers, 0])
    if not getattr(pipe.model, "use_kernels", False):
        pytest.skip("this transformers swaps no kernels in by default")
    found = pipe.model.model.norm.forward
    pipe.model.train()
    assert pipe.model.model.norm.forward is not found
    assert_trains_like(pipe, reference.train())
    assert type(pipe.model.model.norm.forward) is type(found)
