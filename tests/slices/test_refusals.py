"""What cannot be sliced runs unsliced, gives the plain result, and says why."""

import copy

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline
from pipehelper.batch import tensors
from tests.integrations import tiny
from tests.slices.tools import CPUS, assert_runs_unsliced, assert_slices_exactly, chunks_run, llama, rows
from tests.support import LanguageModel, language_loss, tokens
from tests.versions import cache_of, with_cache


def test_bidirectional_attention_is_reported_once():
    with pytest.warns(UserWarning, match="not sliced.*bidirectional") as caught:
        assert_slices_exactly(llama(is_causal=False), CPUS, rows(), pieces=1)
    assert len(caught) == 1


def test_an_encoder():
    assert_runs_unsliced(
        hf.BertForMaskedLM(hf.BertConfig(**tiny.TOKENS, **tiny.SIZES | {"num_hidden_layers": 2})).eval(),
        rows(),
        "",
    )


def test_recurrent_layers():
    model = llama(hf.Lfm2ForCausalLM, layer_types=["conv", "full_attention"])
    assert_runs_unsliced(model, rows(), "recurrent")


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 1.1, 1.2, 1.3]}


@pytest.mark.parametrize(
    ("rope", "dtype"), [({"rope_type": "dynamic"}, torch.float32), (LONG_ROPE, torch.bfloat16)]
)
def test_positions_that_stretch_only_beyond_the_checked_row(rope, dtype):
    model = llama(rope_parameters={**rope, "factor": 2.0, "rope_theta": 1e4}, max_position_embeddings=40).to(
        dtype
    )
    reference, pipe = copy.deepcopy(model), Pipeline(model, CPUS, slices=4)
    with torch.no_grad():
        with chunks_run(pipe, 4):
            pipe(**rows(length=40))
        with pytest.warns(UserWarning, match="positions depend on the length"), chunks_run(pipe, 1):
            torch.testing.assert_close(pipe(**(batch := rows())).logits, reference(**batch).logits)
        with chunks_run(pipe, 4):
            pipe(**rows(length=35))


class Uneven(torch.nn.Module):
    """In the slices of a short row, its output and its own gradient are each off by a factor."""

    def __init__(self, *factors):
        super().__init__()
        self.weight, self.factors = torch.nn.Parameter(torch.ones(16)), factors

    def forward(self, x):
        output, gradient = (1, 1) if x.shape[1] > 20 else self.factors
        return output * x * (self.weight.detach() + gradient * (self.weight - self.weight.detach()))


@pytest.mark.parametrize(
    ("dtype", "factors", "pieces"),
    [(torch.bfloat16, (1.05, 1.3), 4), (torch.bfloat16, (1, 0), 1), (torch.float32, (1, 1.004), 1)],
)
@pytest.mark.filterwarnings("ignore:.*not sliced")
def test_only_in_16_bits_may_rounding_exceed_the_usual_tolerance(dtype, factors, pieces):
    model = llama(hf.LlamaModel)
    model.norm = Uneven(*factors)
    with chunks_run(pipe := Pipeline(model.to(dtype), CPUS, slices=4), pieces):
        pipe(rows()["input_ids"])


def test_eager_attention_from_padding_on_the_left():
    model = llama(attn_implementation="eager")
    assert_slices_exactly(copy.deepcopy(model), CPUS, rows(left=[5], prompt=8))
    assert_runs_unsliced(model, rows(left=[5]), "padding on the left")


def test_layers_that_are_skipped_at_random():
    sizes = {"ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0, "layerdrop": 1e-9}
    assert_runs_unsliced(llama(hf.OPTForCausalLM, **sizes), rows(), "skips layers")


def test_noise_whose_size_depends_on_the_length():
    model = llama()
    model.model.embed_tokens.neftune_noise_alpha = 1e-9
    model.model.embed_tokens.register_forward_hook(hf.integrations.neftune.neftune_post_forward_hook)
    assert_runs_unsliced(model, rows(), "random numbers")


def test_a_hook_that_keeps_a_layers_output():
    def compute_loss(model, batch):
        return model(**batch).loss + kept["hidden"][:, 0].square().mean()

    model, kept = llama(), {}
    model.model.layers[1].register_forward_hook(lambda *call: kept.update(hidden=call[2]))
    assert_runs_unsliced(model, rows(), "hook", compute_loss)


def test_a_mask_of_the_users_own():
    batch = rows() | {"attention_mask": torch.ones(1, 1, 50, 50, dtype=torch.bool)}
    assert_runs_unsliced(llama(), batch, "attention_mask")


def test_a_cache_that_holds_tokens():
    model, ids = llama().eval(), rows()["input_ids"]
    expected = model.generate(ids, max_new_tokens=3)
    with torch.no_grad():
        cache = cache_of(model(ids[:, :10]))
    pipe, mask = Pipeline(model, CPUS, slices=4), torch.ones_like(ids)
    with pytest.warns(UserWarning, match="holds tokens already"):
        found = pipe.generate(ids, attention_mask=mask, **with_cache(cache), max_new_tokens=3)
    assert torch.equal(found, expected)


def test_the_check_leaves_the_cache_of_a_recurrent_model_alone():
    model = llama(hf.Lfm2ForCausalLM, layer_types=["conv", "full_attention"]).eval()
    ids, options = rows()["input_ids"], {"max_new_tokens": 2, "return_dict_in_generate": True}
    expected = model.generate(ids, **options)
    with pytest.warns(UserWarning, match="recurrent"):
        found = Pipeline(model, CPUS, slices=4).generate(ids, **options)
    torch.testing.assert_close(tensors(found, caches=True), tensors(expected, caches=True))


def test_a_compute_loss_on_several_chunks():
    assert_runs_unsliced(llama(), rows(2), "compute_loss", tiny.own_loss, chunks=2, pieces=2)


def test_a_model_that_takes_no_cache():
    assert_runs_unsliced(LanguageModel(), tokens(1, 50), "no causal model", language_loss)


@pytest.mark.parametrize("slices", [0, -1, 2.5, "4", True])
def test_a_bad_number(slices):
    with pytest.raises(ValueError, match="slices"):
        Pipeline(llama(), CPUS, slices=slices)
