"""Keys and values are kept once, and no mask is kept at all."""

import gc

import pytest
import torch
import transformers as hf
from torch.profiler import profile

from pipehelper import Pipeline, _torch
from tests.slices.tools import CPUS, chunks_run, llama, rows


def saved_bytes(model, slices, *batches, cast=False):
    """For each batch, what the host's allocator holds between the forward pass and the backward pass."""
    pipe = Pipeline(model, CPUS, slices=slices, chunks=1)
    with torch.autocast("cpu", torch.bfloat16, enabled=cast):
        pipe(**batches[0])
    return [_saved_by(pipe, batch, cast) for batch in batches]


def _saved_by(pipe, batch, cast):
    with torch.autocast("cpu", torch.bfloat16, enabled=cast):
        before = _alive()
        with chunks_run(pipe, pipe.plan.slices), torch.autograd.graph.saved_tensors_hooks(_kept, lambda x: x):
            output = pipe(**batch)
    after = _alive()
    output.loss.backward()
    return sum(storage.nbytes() for key, storage in after.items() if key not in before)


def _kept(tensor):
    return tensor.detach()  # so that it has a Python object, which the collector can find


def _alive():
    gc.collect()
    found = (
        x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu and x.layout is torch.strided
    )
    return {_torch.storage_id(x): x.untyped_storage() for x in found}


@pytest.mark.parametrize(
    ("kind", "options", "padding", "cast"),
    [
        (hf.LlamaForCausalLM, {}, 9, True),
        (hf.MistralForCausalLM, {"sliding_window": 50}, 0, False),
    ],
    ids=["padded, under autocast", "sliding"],
)
def test_memory_is_linear_in_the_length_whatever_the_slices(kind, options, padding, cast):
    model = llama(kind, num_key_value_heads=2, use_cache=False, **options)
    batches = [rows(length=length, left=[padding]) for length in (128, 512)]
    (few,), (many, long) = (
        saved_bytes(model, 2, batches[0], cast=cast),
        saved_bytes(model, 8, *batches, cast=cast),
    )
    assert many == pytest.approx(few, rel=0.05)
    assert long == pytest.approx(4 * many, rel=0.05)


def test_slices_keep_what_the_plain_model_keeps_even_with_its_cache():
    model, batch = llama(num_key_value_heads=2), rows(length=256)
    assert saved_bytes(model, 8, batch) == pytest.approx(saved_bytes(model, 1, batch), rel=0.05)


def test_attention_stays_on_its_fused_kernel():
    pipe, batch = Pipeline(llama(), CPUS, slices=4), rows()
    pipe.forward_backward(batch)
    with profile(experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)) as record:
        pipe.forward_backward(batch)
    names = {event.name for event in record.events()}
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in names
    assert not names & {"aten::_scaled_dot_product_attention_math", "aten::repeat_interleave"}


def test_a_step_leaves_nothing_on_the_devices(accelerators):
    model, batch = llama(), rows(left=[3])
    pipe = Pipeline(model, accelerators[:2], slices=2)
    pipe.forward_backward(batch)
    gc.collect()
    before = list(map(torch.accelerator.memory_allocated, accelerators))
    gc.disable()
    try:
        pipe.forward_backward(batch)
        pipe(**batch).loss.backward()
        pipe(**batch)
        assert list(map(torch.accelerator.memory_allocated, accelerators)) == before
    finally:
        gc.enable()
