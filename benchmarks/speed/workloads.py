"""What is timed: five models with their batches, each in three sizes. Weights are random, dropout is off."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.speed import pieces
from benchmarks.speed.transformer import VOCABULARY, Transformer

Batch = dict[str, Tensor]

SIZES = ("quick", "cpu", "gpu")
IGNORED = -100


@dataclass(frozen=True)
class Workload:
    """A model and one batch for it.

    Attributes:
        title: A line for tables.
        architecture: Builds the model.
        take_apart: Turns that model into a chain of pieces.
        batch: All rows, padded to the longest.
        count: The number of chunks.
        trains: If not, the model returns `scores` and has no backward pass.
        shift: The labels at the start of each row that the model's loss leaves out.
    """

    title: str
    architecture: Callable[[], nn.Module]
    take_apart: Callable[[Any], list[pieces.Piece]]
    batch: Batch
    count: int
    trains: bool = True
    shift: int = 0

    @property
    def ragged(self) -> bool:
        return "attention_mask" in self.batch

    @cached_property
    def chunks(self) -> list[Batch]:
        """The batch in equal numbers of rows. A ragged chunk is as long as its own longest row."""
        split = zip(*(tensor.chunk(self.count) for tensor in self.batch.values()), strict=True)
        chunks = [dict(zip(self.batch, tensors, strict=True)) for tensors in split]
        return [trim(c, int(c["attention_mask"].sum(1).max())) for c in chunks] if self.ragged else chunks

    @property
    def unpipelined(self) -> list[Batch]:
        """The calls that one would make without a pipeline: one, unless that wastes work on padding."""
        return self.chunks if self.ragged else [self.batch]

    def model(self) -> nn.Module:
        """A fresh model, the same in every process."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.architecture().train(self.trains)

    def shares(self, rows: Batch) -> Tensor:
        """Each row's part of the whole batch's scored tokens."""
        scored, total = ((b["labels"][:, self.shift :] != IGNORED).sum(1) for b in (rows, self.batch))
        return scored / total.sum()


def trim(chunk: Batch, length: int) -> Batch:
    return {name: tensor[:, :length].contiguous() for name, tensor in chunk.items()}


def moved(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def _tokens(vocabulary: int, rows: int, lengths: Iterable[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocabulary, (rows, length), generator=generator) for length in lengths]


def _transformer(size: str, count: int, scores: bool = False) -> Workload:
    width, depth, rows, length = {
        "quick": (16, 4, 1, 8),
        "cpu": (256, 8, 4, 128),
        "gpu": (1024, 16, 4, 512),
    }[size]
    ids, labels = _tokens(VOCABULARY, rows * count, [length, length])
    task = "forward only, " * scores
    return Workload(
        f"{task}{depth} blocks of width {width}, {len(ids)} rows of {length} tokens",
        partial(Transformer, width, depth, scores),
        pieces.of_transformer,
        {"input_ids": ids, "labels": labels},
        count,
        trains=not scores,
    )


def _distilgpt2(size: str, count: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    rows, length = {"quick": (1, 8), "cpu": (1, 32), "gpu": (4, 256)}[size]
    shape: dict[str, Any] = {"n_layer": 6}  # otherwise, distilgpt2 is configured as GPT-2 is by default
    if size == "quick":
        shape = {"n_layer": 3, "n_embd": 24, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(**shape, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    (ids,) = _tokens(config.vocab_size, rows * count, [length])
    return Workload(
        f"{config.n_layer} layers, tied head of {config.vocab_size:,}, {len(ids)} rows of {length} tokens",
        partial(GPT2LMHeadModel, config),
        pieces.of_gpt2,
        {"input_ids": ids, "labels": ids},
        count,
        shift=1,
    )


def _lora(size: str, count: int) -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    width, depth, vocabulary, rows, longest = {
        "quick": (16, 4, 99, 2, 16),
        "cpu": (256, 8, 4096, 2, 128),
        "gpu": (1024, 16, 32000, 4, 512),
    }[size]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=depth,
        num_attention_heads=4,
        use_cache=False,
    )
    # Adapters start at random: with the usual zeros, half of the gradients would be zero and prove nothing.
    adapters = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    # Rows of like length share a chunk and the chunks come in any order, as from a length-grouped sampler.
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    lengths = torch.linspace(longest, longest // 8, rows * count).long().view(count, rows)[order].flatten()
    mask = torch.arange(longest) < lengths[:, None]
    (ids,) = _tokens(vocabulary, len(mask), [longest])
    return Workload(
        f"Llama, {depth} layers of width {width}, {len(ids)} rows of {longest // 8} to {longest} tokens",
        lambda: get_peft_model(LlamaForCausalLM(config), adapters),
        pieces.of_lora,
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, IGNORED)},
        count,
        shift=1,
    )


def _encoder_decoder(size: str, count: int) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    width, depth, vocabulary, rows, source, target = {
        "quick": (16, 2, 99, 1, 8, 6),
        "cpu": (256, 4, 4096, 3, 48, 32),
        "gpu": (1024, 8, 32128, 4, 512, 256),
    }[size]
    config = T5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=width // 4,
        d_ff=4 * width,
        num_layers=depth,
        num_heads=4,
        dropout_rate=0.0,
        use_cache=False,
    )
    ids, labels = _tokens(vocabulary, rows * count, [source, target])
    return Workload(
        f"T5, {depth} + {depth} layers of width {width}, {len(ids)} rows of {source} + {target} tokens",
        partial(T5ForConditionalGeneration, config),
        pieces.of_t5,
        {"input_ids": ids, "decoder_input_ids": nn.functional.pad(labels, (1, -1)), "labels": labels},
        count,
    )


WORKLOADS: dict[str, Callable[[str, int], Workload]] = {
    "transformer": _transformer,
    "distilgpt2": _distilgpt2,
    "lora": _lora,
    "encoder-decoder": _encoder_decoder,
    "scoring": partial(_transformer, scores=True),
}
"""Each is built from one of `SIZES` and the number of chunks."""
