"""Fine-tuning. Each run is one optimizer step, and returns its gradients."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import peft
import torch
import transformers as hf
import trl
from accelerate.utils import send_to_device
from torch import nn

from benchmarks.simulation.steps import repeating
from benchmarks.speed.check import Named, gradients
from benchmarks.workflows.contest import Contest, Run, Setup, text, tokenizer
from pipehelper import Pipeline
from pipehelper.integrations.transformers import attach

_WINDOW = 16


def sft(setup: Setup) -> Contest:
    """TRL's SFT with LoRA, checkpointing and dropout, one row in a batch, and 16 accumulation steps."""
    rows = {"text": [text(setup.length - 1) for _ in range(_WINDOW)]}
    return _trainers(setup, trl.SFTTrainer, trl.SFTConfig, rows, dropout=0.05)


def dpo(setup: Setup) -> Contest:
    """TRL's DPO with LoRA, one pair in a batch, and 16 accumulation steps."""
    rows = {
        key: [text(setup.length // 4) for _ in range(_WINDOW)] for key in ("prompt", "chosen", "rejected")
    }
    return _trainers(setup, trl.DPOTrainer, trl.DPOConfig, rows, dropout=0.0)


def padded(setup: Setup) -> Contest:
    """TRL's SFT with LoRA on one batch of 16 rows, of which 40% is padding and half of the rest a prompt."""
    halves = [length // 2 for length in _lengths(setup).tolist()]
    rows = {"prompt": list(map(text, halves)), "completion": [text(half - 1) for half in halves]}
    return _trainers(setup, trl.SFTTrainer, trl.SFTConfig, rows, dropout=0.0, batch=_WINDOW)


def padded_loop(setup: Setup) -> Contest:
    """A full fine-tune on such a batch, in a loop of one's own."""
    model, columns, lengths = setup.llama(), torch.arange(setup.length), _lengths(setup)[:, None]
    ids = torch.randint(2, model.config.vocab_size, (_WINDOW, setup.length)) * (columns < lengths)
    labels = ids.masked_fill((columns >= lengths) | (columns < lengths / 2), -100)
    batch = {"input_ids": ids, "attention_mask": (columns < lengths).long(), "labels": labels}
    mapped, pipe = setup.device_mapped(model), Pipeline(model, setup.devices, check=True, **setup.options)

    def stock() -> None:
        mapped.zero_grad()
        mapped(**{name: x.to(setup.devices[0]) for name, x in batch.items()}).loss.backward()

    def ours() -> None:
        model.zero_grad()
        pipe.forward_backward(batch)

    return Contest(_own_loop(stock, mapped), _own_loop(ours, model), model)


def _lengths(setup: Setup) -> torch.Tensor:
    return (torch.linspace(0.2, 1, _WINDOW) * setup.length).round().long()[torch.randperm(_WINDOW)]


def _own_loop(step: Callable[[], None], model: nn.Module) -> Run:
    def once() -> Named:
        step()
        return gradients(model)

    return Run(once, repeating(step))


def _trainers_loop(trainer: Any) -> Run:
    def train(steps: int, event: str, action: Callable[[], None]) -> None:
        callback, trainer.args.max_steps = hf.TrainerCallback(), steps
        setattr(callback, event, lambda *_, **__: action())
        trainer.add_callback(callback)
        trainer.train()
        trainer.remove_callback(callback)

    def once() -> Named:
        found: Named = []
        train(1, "on_pre_optimizer_step", lambda: found.extend(gradients(trainer.model)))
        return found

    return Run(once, lambda steps, after_each: train(steps, "on_step_end", after_each))


def _trainers(
    setup: Setup, kind: type, config: type, rows: dict[str, list[str]], dropout: float, batch: int = 1
) -> Contest:
    datasets.disable_progress_bars()

    def build(model: nn.Module) -> Any:
        torch.manual_seed(1)
        steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": _WINDOW // batch}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
        kinds = {"bf16": setup.dtype is torch.bfloat16, "use_cpu": setup.devices[0].type == "cpu"}
        args = config(
            tempfile.gettempdir(),
            max_steps=1,
            learning_rate=0.0,
            max_length=setup.length,
            **kinds,
            **steps,
            **quiet,
        )
        lora = peft.LoraConfig(
            r=16, lora_dropout=dropout, target_modules="all-linear", init_lora_weights=False
        )
        data = datasets.Dataset.from_dict(rows)
        trainer = kind(model, args=args, train_dataset=data, processing_class=tokenizer(), peft_config=lora)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    model = setup.llama()
    stock = build(setup.device_mapped(model))
    if hasattr(stock.model, "hf_device_map"):
        # TRL's fused head bypasses accelerate's hook that does this, and its loss then mixes two devices.
        stock.model.register_forward_hook(lambda _, __, output: send_to_device(output, setup.devices[0]))
    ours = attach(build(copy.deepcopy(model)), setup.devices, **setup.options)
    dropouts = [x for trainer in (stock, ours) for x in trainer.model.modules() if type(x) is nn.Dropout]
    return Contest(_trainers_loop(stock), _trainers_loop(ours), ours.model, dropouts)
