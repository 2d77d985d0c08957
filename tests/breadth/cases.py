"""The classes that are tried with `check=True`, and a tiny model and two batches for each."""

import contextlib
import copy
import functools
import re
import traceback
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.breadth import denoisers, models, tasks
from tests.breadth.media_configs import RECIPES, small_config
from tests.breadth.models import MOST_PARAMETERS, DoesNotRun
from tests.breadth.rows import ROWS, case_of, case_of_rows

# For each task: how its rows are made, and the lists of transformers that name its classes.
LISTS = {
    "ctc": (tasks.ctc, ["CTC"]),
    "speech": (tasks.speech_to_text, ["SPEECH_SEQ_2_SEQ"]),
    "detection": (tasks.detection, ["OBJECT_DETECTION", "ZERO_SHOT_OBJECT_DETECTION"]),
    "segmentation": (
        tasks.segmentation,
        ["SEMANTIC_SEGMENTATION", "UNIVERSAL_SEGMENTATION", "INSTANCE_SEGMENTATION"],
    ),
    "contrastive": (tasks.contrastive, ["ZERO_SHOT_IMAGE_CLASSIFICATION"]),
    "image-text": (tasks.image_to_text, ["IMAGE_TEXT_TO_TEXT"]),
}
TASKS = (*LISTS, "diffusers")
# These take `return_loss` too, but transformers lists them under no task.
UNLISTED = (
    "ClapModel",
    "GroupViTModel",
    "Owlv2Model",
    "OwlViTModel",
    "PeAudioModel",
    "PeVideoModel",
    "VisionTextDualEncoderModel",
    "XCLIPModel",
)
MEDIA = r"pixel_values\w*|flattened_patches|input_values|input_features|latents"


def classes(task):
    if task in models.TASKS:
        return [name for name, (listed, _) in models.architectures().items() if listed == task]
    if task == "diffusers":
        return denoisers.classes()
    tables = [getattr(modeling_auto, f"MODEL_FOR_{title}_MAPPING_NAMES") for title in LISTS[task][1]]
    entries = [entry for table in tables for entry in table.values()]
    names = [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]
    return list(dict.fromkeys([*names, *(UNLISTED if task == "contrastive" else ())]))


def build_case(task, name):
    """The first model of this class, and the first layout of its inputs, that train on one device."""
    if task in models.TASKS:
        return _case_of_batch(*models.build(name))
    if task == "diffusers":
        makers, layouts = denoisers.makers(name), denoisers.rows
        functions = {"compute_loss": denoisers.denoising_loss, "predict": denoisers.predict}
    else:
        makers = (functools.partial(_transformer, name, recipe) for recipe in RECIPES)
        layouts, functions = LISTS[task][0], {}
    reasons = []
    for make in makers:
        with _noting_failure(reasons):
            model = _small_model(make)
            for make_row in layouts(model):
                with _noting_failure(reasons):
                    torch.manual_seed(0)
                    return _proven(case_of(model, make_row, **functions))
    raise DoesNotRun(" | ".join([*dict.fromkeys(reasons)][:6]) or "it takes none of the task's inputs")


@contextlib.contextmanager
def fixed_points():
    """Mask2Former's loss, and others after it, compare masks at random points. Give every mask the same."""
    draw = torch.rand

    def rand(*shape, **options):
        drawn = draw(*shape, **options)  # in any case, so that a pipeline sees the model draw
        if drawn.ndim == 3 and drawn.shape[-1] == 2:
            drawn[:] = torch.arange(1, drawn.shape[1] + 1)[:, None] * torch.tensor([2**0.5, 3**0.5]) % 1
        return drawn

    with mock.patch.object(torch, "rand", rand):
        yield


@contextlib.contextmanager
def _noting_failure(reasons):
    try:
        yield
    except Exception as error:
        frame = next(
            f for f in traceback.extract_tb(error.__traceback__)[::-1] if "/torch/" not in f.filename
        )
        words = " ".join(str(error).split())[:160]
        reasons.append(f"{type(error).__name__}: {words} ({Path(frame.filename).name}:{frame.lineno})")


def _transformer(name, recipe):
    kind = getattr(transformers, name)
    return kind(small_config(kind, recipe))


def _small_model(make):
    with torch.device("meta"):
        if (size := sum(parameter.numel() for parameter in make().parameters())) > MOST_PARAMETERS:
            raise DoesNotRun(f"{size / 1e6:.0f} million parameters remain")
    torch.manual_seed(0)
    model = make().float().train()
    models.perturb(model)
    for module in model.modules():
        if hasattr(module, "dropout_prob"):  # diffusers drops class labels by this
            module.dropout_prob = 0.0
    return model


def _proven(case):
    """The case itself, if it is fit to judge a pipeline by."""
    batch = case.batches[0]

    def loss_of(model, batch):
        with fixed_points():
            return case.compute_loss(model, copy.deepcopy(batch))

    model = copy.deepcopy(case.model)
    if (loss := loss_of(model, batch)) is None:
        raise DoesNotRun("it returns no loss")
    loss.backward()
    if not all(x.isfinite().all() for x in (loss, *(p.grad for p in model.parameters())) if x is not None):
        raise DoesNotRun("its loss or gradient is not finite")
    with torch.no_grad():
        if not torch.isclose(loss, again := loss_of(copy.deepcopy(case.model), batch), rtol=1e-6):
            raise DoesNotRun("it draws random numbers even without dropout, so no two runs agree")
        other = {name: value**2 if re.fullmatch(MEDIA, name) else value for name, value in batch.items()}
        if torch.equal(again, loss_of(copy.deepcopy(case.model), other)):
            raise DoesNotRun("its loss does not depend on the image or sound")
    return case


def _case_of_batch(model, batch):
    """For the five tasks that also run unchecked. The second batch has other rows, in another order."""
    other = {}
    for name, value in batch.items():
        if value.is_floating_point():
            other[name] = torch.randn_like(value)
        else:  # ordinary tokens run from 5 to 19
            other[name] = torch.where((value >= 5) & (value < 20), 24 - value, value).roll(1, 0)
    rows = [[{name: x[[row]] for name, x in one.items()} for row in range(ROWS)] for one in (batch, other)]
    return case_of_rows(model, *rows)
