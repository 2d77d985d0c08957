"""lm-eval, `transformers.pipeline` and sentence-transformers give their stock results, and overlap."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.util import batch_to_device

from pipehelper import parallelize
from tests.integrations import tiny
from tests.overlap import overlapping

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = [" ".join(tiny.WORDS[start : start + 2 + start % 5]) for start in range(0, 24, 3)]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def both(model, devices):
    return copy.deepcopy(model).to(devices[0]), parallelize(model, devices, chunks=2, timeout=60)


def homes(model):
    return {parameter.device for parameter in model.parameters()}


def test_lm_eval_scores_and_generates(devices):
    plain, model = both(tiny.llama().eval(), devices)
    stock, ours = (
        HFLM(each, tokenizer=tiny.tokenizer(), batch_size=4, max_length=16) for each in (plain, model)
    )

    def ask(judge, kind, *arguments):
        requests = [Instance(kind, {}, (text, *arguments), index) for index, text in enumerate(TEXTS)]
        return getattr(judge, kind)(requests, disable_tqdm=True)

    for question in (("loglikelihood", " w3 w4"), ("loglikelihood_rolling",)):
        with overlapping(model):
            torch.testing.assert_close(ask(ours, *question), ask(stock, *question), **CLOSE)
    question = "generate_until", {"until": ["w7"], "max_gen_toks": 3}
    assert ask(ours, *question) == ask(stock, *question)
    assert homes(model) == set(devices)


def test_a_pipeline_of_transformers_generates(devices):
    plain, model = both(tiny.llama(), devices)
    options = {"tokenizer": tiny.tokenizer(padding_side="left"), "batch_size": 4}
    stock = hf.pipeline("text-generation", plain, device=devices[0], **options)
    ours = hf.pipeline("text-generation", model, **options)
    greedy = {"max_new_tokens": 3, "do_sample": False}
    assert ours(TEXTS, **greedy) == stock(TEXTS, **greedy)
    assert homes(model) == set(devices)


def test_a_pipeline_of_transformers_classifies(devices):
    plain, model = both(tiny.bert(), devices)
    options = {"tokenizer": tiny.tokenizer(), "batch_size": 4}
    expected = hf.pipeline("text-classification", plain, device=devices[0], **options)(TEXTS)
    with overlapping(model):
        found = hf.pipeline("text-classification", model, **options)(TEXTS)
    assert found == [{**each, "score": pytest.approx(each["score"], abs=1e-5)} for each in expected]
    assert homes(model) == set(devices)


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # transformers knows none for virtual devices
    tiny.bert(hf.BertModel, max_position_embeddings=16).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    parts = [
        modules.Transformer(str(tmp_path)),
        modules.Pooling(16),
        modules.Dense(16, 8),
        modules.Normalize(),
    ]
    return SentenceTransformer(modules=parts, device="cpu")


def test_sentence_transformers_encodes(devices, encoder):
    plain, model = both(encoder, devices)
    with overlapping(model):
        torch.testing.assert_close(model.encode(TEXTS, batch_size=4), plain.encode(TEXTS, batch_size=4))
    assert homes(model) == set(devices)


@pytest.mark.parametrize(
    ("devices", "cached"), [("cpu", True), ("accelerators", False)], indirect=["devices"]
)
def test_sentence_transformers_learns_to_rank(devices, encoder, cached):
    found = []
    for model in both(encoder, devices):
        rank = losses.MultipleNegativesRankingLoss(model)
        rank = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4) if cached else rank
        optimizer = torch.optim.SGD(model.train().parameters(), 0.01)
        for _ in range(2):
            columns = [batch_to_device(model.preprocess(x), model.device) for x in (TEXTS, TEXTS[::-1])]
            with overlapping(model, backward=True) if model is encoder else nullcontext():
                (loss := rank(columns, None)).backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append({name: x.detach().cpu() for name, x in [*model.named_parameters(), ("loss", loss)]})
    torch.testing.assert_close(found[1], found[0], **CLOSE)


@pytest.mark.parametrize(("devices", "rows"), [("accelerators", 4), ("cpu", 1)], indirect=["devices"])
def test_a_cached_loss_repeats_the_dropout_of_its_first_pass(devices, encoder, rows):
    """It embeds each batch without gradients, and again in a hook of the backward pass."""
    if torch.__version__ < "2.13" and torch.device(devices[0]).type == "vdev":
        pytest.skip("the loss calls fork_rng, which takes every accelerator for CUDA in torch 2.11")
    warnings.filterwarnings("ignore", "The last 4 calls")
    for module in encoder.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5
    model, seen = parallelize(encoder, devices, chunks=2, timeout=60), []
    model.register_forward_hook(lambda _, args, output: seen.append(output["sentence_embedding"].detach()))
    columns = [batch_to_device(model.preprocess(TEXTS[:4]), model.device) for _ in range(2)]
    losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=rows)(columns, None).backward()
    first, second = torch.cat(seen).chunk(2)
    torch.testing.assert_close(second, first)
    assert not torch.allclose(*first.chunk(2))
