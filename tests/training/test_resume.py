"""Building on the meta device, and stopping and resuming a pipelined run."""

import copy

import pytest
import torch
from torch import nn

from pipehelper import RampUpBatchSize, load_checkpoint, save_checkpoint
from tests.support import LanguageModel, assert_same_gradients, language_loss, tokens
from tests.training.tools import assert_close, assert_identical, pipeline


def built_large(devices, **options):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = LanguageModel(4)
    return pipeline(model, devices, **options)


def test_a_meta_model_has_the_same_weights_on_any_split_and_trains(devices):
    reference, batch = LanguageModel(4), tokens()
    reference.load_state_dict(built_large(["cpu"]).model.state_dict())
    language_loss(reference, batch).backward()
    for count, options in [(4, {}), (2, {"balance": [3, 1]}), (2, {"schedule": "zb-v"})]:
        pipe = built_large(devices[:count], **options)
        model = pipe.model
        assert model.head.weight is model.embed.weight
        assert {parameter.device for parameter in model.parameters()} == set(devices[:count])
        assert_identical(model.state_dict(), reference.state_dict())
        pipe.forward_backward(batch, language_loss)
        assert_same_gradients(model, reference)


def test_a_meta_model_is_never_whole_on_one_device(virtual, accelerators):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)))
    resting = [torch.accelerator.memory_allocated(device) for device in accelerators]
    for device in accelerators:
        torch.accelerator.reset_peak_memory_stats(device)
    pipeline(model, accelerators)
    layer = sum(parameter.nbytes for parameter in model[0].parameters())
    for device, rest in zip(accelerators, resting, strict=True):
        assert 2 * layer <= torch.accelerator.max_memory_allocated(device) - rest <= 3 * layer


class Run:
    """Everything that a checkpoint holds. Without devices, there is no pipeline."""

    def __init__(self, devices, dropout, seed, **options):
        torch.manual_seed(0)
        data = tokens(20)
        self.dataset = torch.utils.data.StackDataset(**data)
        torch.manual_seed(seed)
        self.model = model = LanguageModel(4, dropout=dropout)
        self.pipe = pipeline(model, devices, **options) if devices else None
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        self.scaler = torch.amp.GradScaler(devices[0].type if devices else "cpu", 8, growth_interval=2)
        self.sizes = RampUpBatchSize(8, 2, start=2, increment=2, samples=12)
        self.parts = {name: getattr(self, name) for name in ("model", "optimizer", "scaler", "sizes")}

    def train(self, steps):
        history = []
        while len(history) < steps:
            batch = next(iter(self.sizes.loader(self.dataset, shuffle=True)))
            self.optimizer.zero_grad()
            if self.pipe is None:
                self.scaler.scale(loss := language_loss(self.model, batch)).backward()
            else:
                loss = self.pipe.forward_backward(batch, language_loss, scaler=self.scaler).loss
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.sizes.step()
            history.append((loss.item(), len(batch["ids"]), self.scaler.get_scale()))
        return history


@pytest.mark.parametrize(
    ("devices", "schedule"), [("cpu", "auto"), ("accelerators", "zb-v")], indirect=["devices"]
)
def test_a_resumed_run_replays_identical_losses(devices, schedule, tmp_path):
    """The resumed run probes and measures where the first no longer did, and that must not show."""
    first, second = (Run(devices[:2], 0.2, seed, schedule=schedule, chunks=3) for seed in (1, 2))
    first.train(3)
    save_checkpoint(tmp_path / "run.pt", **first.parts)
    expected = first.train(3)
    load_checkpoint(tmp_path / "run.pt", **second.parts)
    assert second.train(3) == expected
    assert [size for _, size, _ in expected] == [6, 8, 8]
    assert_identical(second.model.state_dict(), first.model.state_dict())


def test_a_run_resumes_on_other_devices_or_with_no_pipeline(devices, tmp_path):
    first = Run(devices, 0.0, 1, chunks=2)
    first.train(2)
    save_checkpoint(tmp_path / "run.pt", **first.parts)
    expected = first.train(2)
    for others in (devices[:2], None):
        second = Run(others, 0.0, 2, chunks=3)
        load_checkpoint(tmp_path / "run.pt", **second.parts)
        assert_close(second.train(2), expected)
        assert second.model.head.weight is second.model.embed.weight
        assert_close(second.model.state_dict(), first.model.state_dict())


def test_plain_torch_save_loads_into_an_unsplit_model(devices, tmp_path):
    model = LanguageModel(4)
    plain = copy.deepcopy(model)
    pipeline(model, devices).forward_backward(tokens(), language_loss)
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    plain.load_state_dict(torch.load(tmp_path / "model.pt", map_location="cpu", weights_only=True))
    batch = tokens()
    assert_close(language_loss(plain, batch), language_loss(model, batch))
