"""Lightning and Accelerate end with their stock weights and metrics on a parallelized model."""

import copy
from contextlib import nullcontext

import accelerate
import lightning
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from pipehelper import parallelize
from tests.overlap import overlapping
from tests.support import LanguageModel, language_loss, tokens

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
TOLERANCES = {False: {"rtol": 1e-4, "atol": 1e-5}, True: {"rtol": 0, "atol": 5e-3}}  # by mixed precision


def loader(batches=4):
    batch = tokens(rows=4 * batches)
    return DataLoader([dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)], 4)


def optimizer_of(model):
    """It has a state for each weight, and shows a gradient of the wrong scale, which Adam would hide."""
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def weights(model):
    return {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}


def homes(model):
    return {parameter.device for parameter in model.parameters()}


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.mean = LanguageModel(layers=4), torchmetrics.MeanMetric()

    def forward(self, ids):
        return self.model(ids)

    def training_step(self, batch):
        self.log("loss", loss := language_loss(self, batch))
        return loss

    def validation_step(self, batch):
        self.mean.update(language_loss(self.model, batch))
        self.log("validation", self.mean)

    def configure_optimizers(self):
        return optimizer_of(self)


class AnyDevice(lightning.pytorch.accelerators.CPUAccelerator):
    """Lightning knows no virtual devices."""

    def setup_device(self, device):
        pass


def trainer_on(device, folder, epochs, mixed):
    strategy = lightning.pytorch.strategies.SingleDeviceStrategy(device, AnyDevice())
    if mixed:
        strategy.precision_plugin = lightning.pytorch.plugins.MixedPrecision("bf16-mixed", device.type)
    silent = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return lightning.Trainer(
        strategy=strategy,
        default_root_dir=folder,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        **silent,
    )


@pytest.mark.parametrize(
    ("devices", "part", "mixed"),
    [("cpu", "", False), ("accelerators", "model", False), ("accelerators", "", True)],
    indirect=["devices"],
)
def test_lightning_trains_validates_and_resumes(devices, tmp_path, part, mixed):
    start, data, found = Task(), loader(), []
    for is_parallel in (False, True):
        for epochs, checkpoint in ((1, None), (2, tmp_path / "last.ckpt")):
            task, trainer = copy.deepcopy(start), trainer_on(devices[0], tmp_path, epochs, mixed)
            if is_parallel:
                parallelize(task.get_submodule(part), devices, chunks=2, timeout=60)
            with overlapping(task, backward=True) if is_parallel else nullcontext():
                trainer.fit(task, data, data, ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "last.ckpt")
        metrics = {name: value.cpu() for name, value in trainer.callback_metrics.items()}
        with overlapping(task) if is_parallel else nullcontext():
            found.append((weights(task), metrics, trainer.validate(task, data, verbose=False)))
    torch.testing.assert_close(found[1][0], found[0][0], **TOLERANCES[mixed])
    torch.testing.assert_close(found[1][1:], found[0][1:], rtol=1e-2 if mixed else 1e-4, atol=0)
    assert homes(task) == set(devices)


@pytest.fixture
def accelerator_on(monkeypatch):
    def forget():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    def make(device, mixed):
        forget()
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
        monkeypatch.setattr("accelerate.accelerator.is_bf16_available", lambda *_: True)
        return accelerate.Accelerator(
            gradient_accumulation_steps=2, mixed_precision="bf16" if mixed else "no"
        )

    yield make
    forget()


def train_an_epoch(accelerator, model, optimizer, data):
    losses = []
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(loss := language_loss(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss).item())
    return losses


@pytest.mark.parametrize(
    ("devices", "when", "mixed"),
    [("cpu", "before", False), ("accelerators", "before", True), ("accelerators", "after", True)],
    indirect=["devices"],
)
def test_accelerate_trains_resumes_and_unwraps(devices, accelerator_on, tmp_path, when, mixed):
    start, batches, found = LanguageModel(layers=4, tied=False), loader(), []
    for line in (None, when):
        for resumes in (False, True):
            model, accelerator = copy.deepcopy(start), accelerator_on(devices[0], mixed)
            if line == "before":
                parallelize(model, devices, chunks=2, timeout=60)
            model, optimizer, data = accelerator.prepare(model, optimizer_of(model), batches)
            if line == "after":
                parallelize(model, devices, chunks=2, timeout=60)
            if resumes:
                accelerator.load_state(tmp_path)
            with overlapping(model, backward=True) if line else nullcontext():
                losses = train_an_epoch(accelerator, model, optimizer, data)
            accelerator.save_state(tmp_path)
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        with overlapping(model) if line else nullcontext():
            losses += [language_loss(model, batch).item() for batch in data]
        found.append((weights(model), losses))
    torch.testing.assert_close(found[1][0], found[0][0], **TOLERANCES[mixed])
    torch.testing.assert_close(found[1][1], found[0][1], rtol=1e-2 if mixed else 1e-4, atol=0)
    assert homes(model) == set(devices)
