"""`pipe.generate` gives the plain model's tokens."""

import copy
import dataclasses
import threading

import pytest
import torch
import transformers as hf

from pipehelper import Along, Chunks, Pipeline, Whole
from tests import versions
from tests.integrations import tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHORT = {"max_new_tokens": 4, "min_new_tokens": 4}


def placed(build, devices):
    """The plain model, and a pipeline of its copy."""
    plain = build().eval()
    return plain, Pipeline(copy.deepcopy(plain), devices, chunks=2, timeout=60)


def layer_devices(layers):
    found = [next(layer.parameters()).device for layer in layers]
    assert len(set(found)) > 1 or torch.accelerator.device_count() == 1
    return found


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2, tiny.t5])
def test_tokens_are_the_plain_models_and_each_cache_is_with_its_layer(accelerators, build, beams, cache):
    plain, pipe = placed(build, accelerators)
    options = {**tiny.prompts(), **SHORT, "num_beams": beams, "cache_implementation": cache}
    expected = plain.generate(**options, return_dict_in_generate=True, output_scores=True)
    output = pipe.generate(**options, return_dict_in_generate=True, output_scores=True)

    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.scores, expected.scores, rtol=1e-4, atol=1e-4)
    layers = next(m for m in pipe.model.get_decoder().children() if isinstance(m, torch.nn.ModuleList))
    halves = [
        getattr(versions.cache_of(output), f"{kind}_attention_cache", versions.cache_of(output))
        for kind in ("self", "cross")
    ]
    for half in halves:
        assert [layer.keys.device for layer in half.layers] == layer_devices(layers)


@pytest.mark.parametrize("beams", [1, 2])
def test_rows_that_finish_early_are_padded(devices, beams):
    plain, pipe = placed(tiny.llama, devices)
    prompts = tiny.prompts()
    end = int(plain.generate(**prompts, **SHORT, num_beams=beams)[0, 6])
    options = {**prompts, "max_new_tokens": 6, "eos_token_id": end, "num_beams": beams}
    if beams > 1:
        options["length_penalty"] = 0.0
    expected = plain.generate(**options)
    assert len({int((row[6:] == end).cumsum(0).eq(0).sum()) for row in expected}) > 1
    assert torch.equal(pipe.generate(**options), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_whisper(accelerators, options):
    plain, pipe = placed(tiny.whisper, accelerators)
    features = torch.randn(3, 8, 12)
    options = {**options, **SHORT}
    assert torch.equal(pipe.generate(features, **options), plain.generate(features, **options))


def test_sampling_repeats_under_a_seed(devices):
    _, pipe = placed(tiny.llama, devices)
    prompts = tiny.prompts()

    def sample(seed):
        torch.manual_seed(seed)
        return pipe.generate(**prompts, **SHORT, do_sample=True, num_return_sequences=2)

    assert torch.equal(sample(1), sample(1))
    assert not torch.equal(sample(1), sample(2))


def test_a_streamer_gets_each_token_while_another_thread_generates(accelerators):
    class Numbers:
        def decode(self, ids, **_):
            return "".join(f"{number} " for number in ids)

    plain, pipe = placed(tiny.llama, accelerators)
    prompt = tiny.prompts(rows=1)
    streamer = hf.TextIteratorStreamer(Numbers(), timeout=60)
    thread = threading.Thread(target=pipe.generate, kwargs={**prompt, **SHORT, "streamer": streamer})
    thread.start()
    pieces = [piece for piece in streamer if piece]
    thread.join()
    assert len(pieces) == 1 + 4
    assert "".join(pieces) == Numbers().decode(plain.generate(**prompt, **SHORT)[0].tolist())


def test_tokens_come_back_to_the_prompts_device(accelerators):
    plain, pipe = placed(tiny.gpt2, accelerators)
    prompts = tiny.prompts()
    tokens = pipe.generate(**{name: value.to(accelerators[2]) for name, value in prompts.items()}, **SHORT)
    assert tokens.device == accelerators[2]
    assert torch.equal(tokens.cpu(), plain.generate(**prompts, **SHORT))
    assert torch.equal(pipe.generate(**SHORT).cpu(), plain.generate(**SHORT))  # no prompt at all


def test_a_tied_head_crosses_once_and_not_for_each_token(accelerators, virtual):
    _, pipe = placed(tiny.gpt2, accelerators)
    size = pipe.model.lm_head.weight.nbytes
    with virtual.trace() as log:
        pipe.generate(**tiny.prompts(rows=1), **SHORT)
    copies = [entry for entry in log if entry.kind == "copy"]
    assert copies
    assert sum(entry.nbytes >= size for entry in copies) <= 1


def test_markers_are_taken_off(accelerators):
    plain, pipe = placed(tiny.llama, accelerators)
    ids, mask = tiny.prompts().values()
    tokens = pipe.generate(Along(ids, 0), attention_mask=Whole(mask), bad_words_ids=Whole([[5]]), **SHORT)
    assert torch.equal(tokens, plain.generate(ids, attention_mask=mask, bad_words_ids=[[5]], **SHORT))
    with pytest.raises(ValueError, match="for each piece"):
        pipe.generate(Chunks([ids[:2], ids[2:]]))


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("filled_by", ["nobody", "the placed model", "the plain model"])
def test_the_callers_cache_is_used_and_extended(accelerators, kind, filled_by):
    plain, pipe = placed(tiny.llama, accelerators)
    ids = torch.randint(3, tiny.VOCABULARY, (3, 6))
    expected = plain.generate(ids, **SHORT)
    assert torch.equal(pipe.generate(ids, **SHORT), expected)
    cache = hf.DynamicCache(config=plain.config) if kind == "dynamic" else hf.StaticCache(plain.config, 12)
    if filled_by != "nobody":
        with torch.no_grad():
            (plain if filled_by == "the plain model" else pipe.model)(
                ids[:, :4], **versions.with_cache(cache)
            )

    assert torch.equal(
        pipe.generate(ids, attention_mask=torch.ones_like(ids), **versions.with_cache(cache), **SHORT),
        expected,
    )
    assert cache.get_seq_length() == 6 + 4 - 1
    assert [layer.keys.device for layer in cache.layers] == layer_devices(pipe.model.model.layers)


def test_a_cache_joined_from_chunks_carries_on(accelerators):
    plain, pipe = placed(tiny.llama, accelerators)
    prompts = tiny.prompts(rows=3)
    with torch.no_grad():
        cache = versions.cache_of(pipe(**{name: value[:, :4] for name, value in prompts.items()}))
        expected_cache = versions.cache_of(plain(**{name: value[:, :4] for name, value in prompts.items()}))
    expected = plain.generate(**prompts, **versions.with_cache(expected_cache), **SHORT)
    assert torch.equal(pipe.generate(**prompts, **versions.with_cache(cache), **SHORT), expected)


def test_a_static_cache_for_a_prefill_in_pieces_is_spread_too(accelerators):
    plain, pipe = placed(tiny.llama, accelerators)
    options = {**tiny.prompts(), **SHORT, "cache_implementation": "static", "prefill_chunk_size": 4}
    output = pipe.generate(**options, return_dict_in_generate=True)
    assert torch.equal(output.sequences, plain.generate(**options))
    assert [layer.keys.device for layer in versions.cache_of(output).layers] == layer_devices(
        pipe.model.model.layers
    )


@pytest.mark.parametrize("in_a_config", [False, True])
def test_a_static_cache_does_not_get_the_whole_model_compiled(in_a_config, monkeypatch):
    plain, pipe = placed(tiny.llama, ["cpu", "cpu"])
    compile_config = hf.CompileConfig()
    compile_config._compile_all_devices = True  # as transformers does on a GPU
    options = {**SHORT, "cache_implementation": "static", "compile_config": compile_config}
    options = {"generation_config": hf.GenerationConfig(**options)} if in_a_config else options
    compiled = []
    monkeypatch.setattr(type(plain), "get_compiled_call", lambda model, _: compiled.append(model) or model)
    prompts, settings = tiny.prompts(), pipe.model.generation_config.to_dict()

    assert torch.equal(pipe.generate(**prompts, **options), plain.generate(**prompts, **options))
    assert compiled == [plain]
    assert pipe.model.generation_config.to_dict() == settings


def test_a_stopping_criterion_stays_the_callers_own(accelerators):
    @dataclasses.dataclass
    class AtLength(hf.StoppingCriteria):
        length: torch.Tensor
        calls: int = 0

        def __call__(self, ids, scores, **_):
            self.calls += 1
            return ids.new_full(ids.shape[:1], ids.shape[1] >= int(self.length), dtype=torch.bool)

    _, pipe = placed(tiny.llama, accelerators)
    criterion = AtLength(torch.tensor(8))
    tokens = pipe.generate(**tiny.prompts(), **SHORT, stopping_criteria=hf.StoppingCriteriaList([criterion]))
    assert (tokens.shape[1], criterion.calls) == (8, 2)


def test_other_inputs_and_ways_of_decoding(accelerators):
    plain, pipe = placed(tiny.llama, accelerators)
    prompt = tiny.prompts(rows=1)
    embedded = {"inputs_embeds": plain.get_input_embeddings()(prompt["input_ids"]).detach()}
    for options in (embedded, {**prompt, "use_cache": False}, {**prompt, "prompt_lookup_num_tokens": 2}):
        assert torch.equal(pipe.generate(**options, **SHORT), plain.generate(**options, **SHORT))


def test_the_model_is_left_as_it_was_even_after_an_error(accelerators):
    _, pipe = placed(tiny.llama, accelerators)
    before = [dict(vars(module)) for module in pipe.model.modules()]
    with pytest.raises(ValueError, match="no_such_option"):
        pipe.generate(**tiny.prompts(), no_such_option=1)
    pipe.generate(**tiny.prompts(), **SHORT)
    assert [vars(module) for module in pipe.model.modules()] == before


def test_a_model_that_cannot_generate_is_named():
    with pytest.raises(TypeError, match="BertForSequenceClassification has no generate"):
        Pipeline(tiny.bert(), ["cpu", "cpu"]).generate(**tiny.prompts())
