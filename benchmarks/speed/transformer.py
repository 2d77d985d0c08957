"""A plain transformer over bytes, whose blocks all cost the same, with or without ParlAI's loop."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

from pipehelper import PipelineHelper

VOCABULARY = 256
HEADS = 4


class Block(nn.Module):
    """Causal attention and a feed-forward layer, each after its norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).unbind(2))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Returns the mean loss or, if it `scores`, each label's log-probability."""

    def __init__(self, width: int, depth: int, scores: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)
        self.scores = scores

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return {"scores" if self.scores else "loss": self.judge(x, labels)}

    def judge(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.norm(x)).flatten(0, 1)
        if self.scores:
            return -functional.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)
        return functional.cross_entropy(logits, labels.flatten())

    def forward_as_parlai(self, input_ids: Tensor, labels: Tensor, rows: int) -> Tensor:
        """The loss or scores of a model that `make_parallel` has spread, in chunks of so many rows."""
        chunks = PipelineHelper.split(self.embedding(input_ids), rows)
        for chunk_idx, layer_nos, next_device in PipelineHelper.schedule_work_items(self.blocks, chunks):
            x = chunks[chunk_idx]
            for layer_no in layer_nos:
                x = self.blocks[layer_no](x)
            chunks[chunk_idx] = PipelineHelper.chunk_to(x, next_device)
        return self.judge(PipelineHelper.join(chunks), labels)
