"""A call whose shapes mislead is right, or says so. One whose shapes merely coincide is left in peace."""

import copy
import warnings

import pytest
import torch
from torch import nn

from pipehelper import Chunks, Pipeline
from pipehelper.batch import cut
from pipehelper.calls.doubts import warn_of_doubtful_weights
from pipehelper.loss.tracing import LossInfo
from tests.support import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("error")

CPUS = ["cpu", "cpu"]
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def mlp(width=6):
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, width))


@pytest.mark.parametrize(("rows", "projection"), [(1, 8), (2, 8), (2, 2), (5, 8)])
def test_contrastive_logits_are_not_joined_silently(rows, projection):
    transformers = pytest.importorskip("transformers")
    config = transformers.CLIPConfig(
        text_config=SMALL | {"vocab_size": 20, "eos_token_id": 2, "bos_token_id": 1},
        vision_config=SMALL | {"image_size": 8, "patch_size": 4},
        projection_dim=projection,
    )
    batch = {"input_ids": torch.randint(3, 20, (2 * rows, 5)), "pixel_values": torch.randn(2 * rows, 3, 8, 8)}
    with Pipeline(transformers.CLIPModel(config), CPUS, chunks=2) as pipe:
        with pytest.warns(UserWarning, match="chunk") as caught:
            pipe(**batch)
        assert sum("logits_per_image" in str(each.message) for each in caught) == 1
        pipe(**batch)


@pytest.mark.parametrize("classes", [1, 2, 7])
def test_as_many_classes_as_rows(classes):
    model, x = mlp(classes), torch.randn(2 * classes, 5)
    expected = model(x)
    with Pipeline(model, CPUS, chunks=2) as pipe:
        torch.testing.assert_close(pipe(x), expected)


@pytest.mark.parametrize("pairs", [False, True])
def test_an_earlier_call_shows_whether_the_width_follows_the_rows(pairs):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, x):
            h = self.layers(x)
            return h @ h.exp().T if pairs else h[:, :3]

    with Pipeline(Model(), CPUS, chunks=2) as pipe:
        pipe(torch.randn(1, 5))
        if pairs:
            with pytest.warns(UserWarning, match="compare every row"):
                pipe(torch.randn(12, 5))
        else:
            pipe(torch.randn(6, 5))


def test_weights_are_in_doubt_only_where_they_would_differ():
    def graphs(name, *sizes):
        return cut(Chunks({"x": torch.ones(n, 5), name: torch.ones(g).long()} for n, g in sizes), 1)

    with Pipeline(mlp(), CPUS) as pipe:
        warn_of_doubtful_weights(pipe._engine, graphs("y", (6, 2), (9, 3)), LossInfo())
        warn_of_doubtful_weights(pipe._engine, graphs("labels", (9, 2), (4, 3)), LossInfo())
        with pytest.warns(UserWarning, match=r"rows of batch\['x'\].*batch\['y'\] has \[2, 3\].*weight="):
            warn_of_doubtful_weights(pipe._engine, graphs("y", (9, 2), (4, 3)), LossInfo())


def test_a_step_on_lists_alone_is_that_of_the_whole_batch():
    def loss(model, chunk):
        pairs = zip(model(torch.stack([x.mean(0) for x in chunk["frames"]])), chunk["wanted"], strict=True)
        return torch.stack([scores[wanted["tags"]].mean() for scores, wanted in pairs]).mean()

    model = mlp()
    reference = copy.deepcopy(model)
    batch = {
        "frames": [torch.randn(n, 5) for n in (3, 9, 2, 4, 1)],
        "wanted": [{"tags": torch.arange(n)} for n in (1, 2, 5, 1, 3)],
    }
    loss(reference, batch).backward()
    with Pipeline(model, CPUS, chunks=3) as pipe:
        assert pipe.forward_backward(batch, loss).weight == 5
    assert_same_gradients(model, reference)


@torch.no_grad()
def test_adapters_chosen_for_each_row_after_a_plain_call():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **SMALL))
    model = peft.get_peft_model(llama, peft.LoraConfig(**options), "first")
    model.add_adapter("second", peft.LoraConfig(**options))
    batch = {
        "input_ids": torch.randint(20, (4, 5)),
        "adapter_names": ["first", "second", "__base__", "second"],
    }
    expected = model.eval()(**batch).logits
    with Pipeline(model, CPUS, chunks=4) as pipe, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one at a time")
        pipe(input_ids=batch["input_ids"])
        for _ in range(2):
            torch.testing.assert_close(pipe(**batch).logits, expected)
