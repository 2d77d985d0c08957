"""Real architectures, unmodified. benchmarks/breadth.py tries all that transformers lists."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.breadth import summarise_checked
from pipehelper import Pipeline
from tests.breadth.cases import build_case
from tests.breadth.checked import Finding, checked_trial, expectations, rows_are_independent
from tests.breadth.models import build
from tests.breadth.rows import case_of
from tests.breadth.trial import Verdict, differences, trial
from tests.support import assert_same_gradients, assert_trains_like_unsplit, gradients, mlp, squared_error

DOZEN = [
    "LlamaForCausalLM",  # shifted labels, rotary tables made outside the layers
    "GPT2LMHeadModel",  # a tied head, and no nn.Linear in the layers
    "MixtralForCausalLM",  # routed experts
    "MambaForCausalLM",  # a recurrence, with its state in a cache
    "Gemma3ForConditionalGeneration",  # a vision tower that text leaves idle, two kinds of mask
    "XLMWithLMHeadModel",  # four lists walked in step
    "DebertaV2ForMaskedLM",  # a tied decoder with a bias of its own
    "T5ForConditionalGeneration",  # a position bias that the first layer hands to the rest
    "BartForConditionalGeneration",  # one embedding used in three places, LayerDrop's draws
    "Qwen3ForSequenceClassification",  # pools each row's last token
    "ViTForImageClassification",
    "SegformerForImageClassification",  # nested lists, with a downsampler before each
]


@pytest.mark.parametrize("name", DOZEN)
def test_transformers_architecture_trains_like_the_whole_batch(name, accelerators):
    outcome = trial(*build(name), accelerators)
    assert (outcome.verdict, outcome.detail, outcome.warnings) == (Verdict.MATCHES, "", [])
    assert len(outcome.path) > 1
    assert outcome.path == sorted(outcome.path)
    assert not outcome.misplaced


def test_experts_whose_capacity_spans_the_rows_are_warned_of(accelerators):
    assert trial(*build("NllbMoeForConditionalGeneration"), accelerators).verdict is Verdict.WARNED


def test_the_trial_notices_a_silent_difference(accelerators):
    def mixes_rows(model, batch):
        logits = model(**batch).logits
        return (logits - logits.mean(0)).square().mean()

    assert trial(*build("ViTForImageClassification"), accelerators, mixes_rows).verdict is Verdict.WRONG


def test_the_trial_notices_one_small_gradient():
    loss, expected = torch.ones(()), {"large": torch.ones(4), "small": torch.full((4,), 1e-3)}
    found = {**expected, "small": expected["small"] * 1.01}
    assert differences(loss, found, loss, expected) == ["small is off by 1.00%"]


# A class for each task of the checked sweep, and whether its rows are independent.
CHECKED = [
    ("ctc", "Wav2Vec2ForCTC", True),  # a loss that is summed, not averaged
    ("speech", "WhisperForConditionalGeneration", True),
    ("detection", "YolosForObjectDetection", True),  # a list of labels, and a mean over all boxes
    ("segmentation", "SegformerForSemanticSegmentation", False),  # BatchNorm in training
    ("contrastive", "CLIPModel", False),
    ("image-text", "LlavaForConditionalGeneration", True),
    ("diffusers", "FluxTransformer2DModel", True),  # positions that all rows share
    ("diffusers", "UNet2DModel", True),
]


@pytest.mark.parametrize(("task", "name", "independent"), CHECKED)
def test_checked_architecture_is_right_and_overlaps_where_it_can(task, name, independent, accelerators):
    case = build_case(task, name)
    assert rows_are_independent(case) == independent
    finding = checked_trial(case, expectations(case), accelerators)
    assert (finding.verdict, finding.detail) == (Verdict.MATCHES, "")
    assert finding.overlapped or not independent


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.005)  # so that chunks that may overlap do, however busy the machine is
        return super().forward(x)


def regression(compute_loss):
    model = nn.Sequential(*(Slow(8, 8) for _ in range(4)))
    return case_of(model, lambda size: {"input": torch.randn(1, 8)}, compute_loss=compute_loss)


def test_the_checked_trial_notices_a_wrong_result_in_either_step(accelerators):
    case = regression(lambda model, batch: model(**batch).mean(0).square().sum())
    finding = checked_trial(case, expectations(case), accelerators, check=False)
    assert finding.verdict is Verdict.WRONG
    assert "step 1: loss" in finding.detail
    assert "step 2: loss" in finding.detail


@pytest.mark.parametrize("serial", [False, True])
def test_the_checked_trial_notices_chunks_that_run_one_at_a_time(serial, accelerators):
    def compute_loss(model, batch):
        calls = model.calls
        loss = model(**batch).square().mean()
        if serial:  # the next chunk starts by reading what this one writes last
            model.calls = calls + 1
        return loss

    case = regression(compute_loss)
    case.model.calls = 0
    finding = checked_trial(case, expectations(case), accelerators, check=False)
    assert (finding.verdict, finding.overlapped) == (Verdict.MATCHES, not serial)


def test_the_checked_trial_notices_a_batch_that_is_not_cut(accelerators):
    case = regression(lambda model, batch: model(**batch).square().mean())
    case.batches[1] = {"input": case.batches[1]["input"][:1]}
    assert not checked_trial(case, expectations(case), accelerators, check=False).overlapped


@pytest.mark.parametrize(
    ("others", "passes"),
    [
        ([Finding(Verdict.MATCHES, independent=True)], True),
        ([Finding(Verdict.MATCHES, independent=True), Finding(Verdict.RAISED, independent=True)], False),
        ([Finding(Verdict.MATCHES)] * 5, True),
        ([Finding(Verdict.WRONG)], False),
    ],
)
def test_the_checked_sweep_fails_on_a_wrong_result_or_too_little_overlap(others, passes):
    findings = [*[Finding(Verdict.MATCHES, independent=True, overlapped=True)] * 9, *others]
    assert summarise_checked({f"ctc/{index}": one for index, one in enumerate(findings)}) == passes


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.first_norm, self.second_norm = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        y = self.second_norm(self.second(self.relu(self.first_norm(self.first(x)))))
        y += self.shortcut(x)
        return self.relu(y)


class ResNet(nn.Module):
    """Laid out like torchvision's: each resolution is an attribute, and activations are edited in place."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.layer1 = nn.Sequential(Residual(4, 4, 1), Residual(4, 4, 1))
        self.layer2 = nn.Sequential(Residual(4, 8, 2), Residual(8, 8, 1))
        self.layer3 = nn.Sequential(Residual(8, 16, 2), Residual(16, 16, 1))
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu_()
        return self.head(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def photos():
    return torch.randn(8, 3, 12, 12), torch.randint(5, (8,))


def classification_loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def assert_uses_every_device(pipe):
    assert len(pipe.plan.stages) == 4
    assert {parameter.device for parameter in pipe.model.parameters()} == set(pipe.plan.devices)


def test_resnet_with_frozen_statistics_trains_like_the_whole_batch(devices):
    assert_uses_every_device(
        assert_trains_like_unsplit(ResNet().eval(), devices, photos(), classification_loss)
    )


def test_resnet_in_training_warns_and_trains_like_a_loop_over_chunks(devices):
    model, (images, classes) = ResNet(), photos()
    reference = copy.deepcopy(model)
    pipe = Pipeline(model, devices, chunks=4)
    with pytest.warns(UserWarning, match="BatchNorm"):
        for _ in range(2):
            pipe.forward_backward((images, classes), classification_loss)
            for chunk in zip(images.chunk(4), classes.chunk(4), strict=True):
                (classification_loss(reference, chunk) / 4).backward()
    assert_same_gradients(model, reference)


class Patches(nn.Sequential):
    def forward(self, x):
        return super().forward(x).flatten(2).transpose(1, 2)


def test_batch_norm_in_chunks_of_one_row(devices):
    """Plain PyTorch 2.13 gets this gradient wrong on the CPU for one row, and right for the whole batch."""
    stem = Patches(nn.Conv2d(3, 8, 2, 2), nn.BatchNorm2d(8))
    model = nn.Sequential(stem, nn.LayerNorm(8), *mlp(4)).eval()
    assert_trains_like_unsplit(model, devices, (torch.randn(4, 3, 4, 4), torch.randn(4, 4, 8)), squared_error)


def convolutions(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.GroupNorm(2, outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1),
    )


class UNet(nn.Module):
    """The first block's output is used again by the last, past all the devices between them."""

    def __init__(self, width=4, levels=4):
        super().__init__()
        self.down = nn.ModuleList(convolutions(width if level else 1, width) for level in range(levels))
        self.middle = convolutions(width, width)
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(width, width, 2, 2) for _ in range(levels))
        self.up = nn.ModuleList(convolutions(2 * width, width) for _ in range(levels))
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([upsample(x), skips.pop()], 1))
        return self.head(x)


def test_unet_with_long_skips_trains_like_the_whole_batch(devices):
    labels = torch.randint(3, (6, 16, 16))
    labels[:3, 5:] = -100
    batch = {"images": torch.randn(6, 1, 16, 16), "labels": labels}
    pipe = assert_trains_like_unsplit(
        UNet(), devices, batch, lambda model, b: functional.cross_entropy(model(b["images"]), b["labels"])
    )
    assert_uses_every_device(pipe)
    stage_of = {layer: index for index, stage in enumerate(pipe.plan.stages) for layer in stage.layers}
    assert stage_of["up.3"] - stage_of["down.0"] > 1


def translation_error(model, batch):
    causal = nn.Transformer.generate_square_subsequent_mask(batch["target"].shape[1])
    padding = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), batch["padding"])
    return functional.mse_loss(
        model(batch["source"], batch["target"], tgt_mask=causal, **padding), batch["next"]
    )


def test_torch_transformer_trains_like_the_whole_batch(devices):
    model = nn.Transformer(8, 2, 4, 4, 16, dropout=0.0, batch_first=True)
    batch = {"source": torch.randn(6, 7, 8), "target": torch.randn(6, 5, 8), "next": torch.randn(6, 5, 8)}
    batch["padding"] = torch.arange(7) >= torch.randint(1, 8, (6, 1))
    assert_uses_every_device(assert_trains_like_unsplit(model, devices, batch, translation_error))
    assert all(gradient is not None for gradient in gradients(model).values())
