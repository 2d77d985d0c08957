"""A transformer whose encoder and decoder drive the pipeline themselves, the way ParlAI's do.

Each class has a plain path and an ``_apply_model_parallel``, which it takes once ``make_parallel`` has spread
its layers. The five classes differ in what travels with a chunk. Run this file to compare the two paths on
the accelerators present, or on the CPU.
"""

import copy

import torch
from torch import nn

from pipehelper import PipelineHelper


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def remember(self, x):
        """The keys and values of ``x``, with rows first, as ``split`` expects."""
        return {"key": self._by_head(self.key(x)), "value": self._by_head(self.value(x))}

    def forward(self, x, memory, allowed):
        """Attend to ``memory`` where ``allowed``, of shape [rows or 1, queries or 1, keys], is true."""
        query = self._by_head(self.query(x))
        scores = query @ memory["key"].transpose(-1, -2) / query.size(-1) ** 0.5
        if allowed is not None:
            scores = scores.masked_fill(~allowed.unsqueeze(1), float("-inf"))
        weights = scores.softmax(-1)
        return self.out((weights @ memory["value"]).transpose(1, 2).flatten(2)), weights

    def _by_head(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


def feed_forward(width):
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
    )


class EncoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward = feed_forward(width)

    def forward(self, x, mask):
        normed = self.norm(x)
        attended, weights = self.attention(normed, self.attention.remember(normed), mask.unsqueeze(1))
        x = x + attended
        return x + self.feed_forward(x), weights


class DecoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.self_attention = Attention(width, heads)
        self.cross_attention = Attention(width, heads)
        self.feed_forward = feed_forward(width)

    def forward(self, x, encoded, mask, state, extra=None, extra_mask=None):
        """Return the output and the new incremental state. ``state`` is ``None`` at the first token."""
        normed = self.norms[0](x)
        past = self.self_attention.remember(normed)
        if state:
            past = {name: torch.cat([state["past"][name], new], dim=2) for name, new in past.items()}
        seen, new = past["key"].size(2), x.size(1)
        causal = torch.ones(1, new, seen, dtype=torch.bool, device=x.device).tril(seen - new)
        x = x + self.self_attention(normed, past, causal)[0]

        source = state["source"] if state else self.cross_attention.remember(encoded)
        x = x + self.cross_attention(self.norms[1](x), source, mask.unsqueeze(1))[0]
        if extra is not None:
            allowed = None if extra_mask is None else extra_mask.unsqueeze(1)
            x = x + self.cross_attention(self.norms[1](x), self.cross_attention.remember(extra), allowed)[0]
        return x + self.feed_forward(x), {"past": past, "source": source}


class Stack(nn.Module):
    """Embeds tokens, and takes the parallel path through its layers if they have been spread."""

    layer_class = None

    def __init__(self, embedding, depth, heads):
        super().__init__()
        self.embedding = embedding
        self.layers = nn.ModuleList(self.layer_class(embedding.embedding_dim, heads) for _ in range(depth))

    def forward(self, tokens, *others, first_position=0):
        x = self.embedding(tokens)
        positions = torch.arange(first_position, first_position + x.size(1), device=x.device)
        x = x + torch.sin(positions[:, None] / torch.arange(1, x.size(2) + 1, device=x.device))
        if getattr(self.layers, "is_model_parallel", False):
            return self._apply_model_parallel(x, *others)
        return self._apply_plain(x, *others)


class Encoder(Stack):
    """The mask travels with the chunk."""

    layer_class = EncoderLayer

    def _apply_plain(self, x, mask):
        for layer in self.layers:
            x, _ = layer(x, mask)
        return x

    def _apply_model_parallel(self, x, mask):
        chunks = PipelineHelper.split((x, mask))
        for chunk_idx, layer_nos, next_device in PipelineHelper.schedule_work_items(self.layers, chunks):
            x, mask = chunks[chunk_idx]
            for layer_no in layer_nos:
                x, _ = self.layers[layer_no](x, mask)
            chunks[chunk_idx] = PipelineHelper.chunk_to((x, mask), next_device)
        return PipelineHelper.join(chunks)[0]


class EncoderWithWeights(Encoder):
    """Also returns the last layer's attention weights: a chunk may grow on its way."""

    def _apply_plain(self, x, mask):
        for layer in self.layers:
            x, weights = layer(x, mask)
        return x, weights

    def _apply_model_parallel(self, x, mask):
        chunks = PipelineHelper.split((x, mask))
        for chunk_idx, layer_nos, next_device in PipelineHelper.schedule_work_items(self.layers, chunks):
            x, mask, *_ = chunks[chunk_idx]
            for layer_no in layer_nos:
                x, weights = self.layers[layer_no](x, mask)
            chunks[chunk_idx] = PipelineHelper.chunk_to((x, mask, weights), next_device)
        x, _, weights = PipelineHelper.join(chunks)
        return x, weights


class Decoder(Stack):
    """Each layer's incremental state is split by rows, but stays on that layer's device."""

    layer_class = DecoderLayer

    def _apply_plain(self, x, encoded, mask, state, *extra):
        new_state = {}
        for layer_no, layer in enumerate(self.layers):
            x, new_state[layer_no] = layer(x, encoded, mask, state.get(layer_no), *extra)
        return x, new_state

    def _apply_model_parallel(self, x, encoded, mask, state):
        chunks = PipelineHelper.split((x, encoded, mask, state))
        for chunk_idx, layer_nos, next_device in PipelineHelper.schedule_work_items(self.layers, chunks):
            x, encoded, mask, state = chunks[chunk_idx]
            for layer_no in layer_nos:
                x, state[layer_no] = self.layers[layer_no](x, encoded, mask, state.get(layer_no))
            chunks[chunk_idx] = (*PipelineHelper.chunk_to((x, encoded, mask), next_device), state)
        x, _, _, state = PipelineHelper.join(chunks)
        return x, state


class TravellingStateDecoder(Decoder):
    """The state travels with the chunk, and so ends on the first device, at the price of more copies."""

    def _apply_model_parallel(self, x, encoded, mask, state):
        chunks = PipelineHelper.split((x, encoded, mask, state))
        for chunk_idx, layer_nos, next_device in PipelineHelper.schedule_work_items(self.layers, chunks):
            x, encoded, mask, state = chunks[chunk_idx]
            for layer_no in layer_nos:
                x, state[layer_no] = self.layers[layer_no](x, encoded, mask, state.get(layer_no))
            chunks[chunk_idx] = PipelineHelper.chunk_to((x, encoded, mask, state), next_device)
        x, _, _, state = PipelineHelper.join(chunks)
        return x, state


class ExtraOutputDecoder(Decoder):
    """Also attends to an extra output, such as retrieved documents. It and its mask may be ``None``."""

    def _apply_model_parallel(self, x, encoded, mask, state, extra=None, extra_mask=None):
        chunks = PipelineHelper.split((x, (encoded, mask), (extra, extra_mask), state))
        for chunk_idx, layer_nos, next_device in PipelineHelper.schedule_work_items(self.layers, chunks):
            x, source, extras, state = chunks[chunk_idx]
            for layer_no in layer_nos:
                x, state[layer_no] = self.layers[layer_no](x, *source, state.get(layer_no), *extras)
            chunks[chunk_idx] = (*PipelineHelper.chunk_to((x, source, extras), next_device), state)
        return PipelineHelper.join([(x, state) for x, _, _, state in chunks])


class Transformer(nn.Module):
    """An encoder and a decoder with one embedding, which is also the head. Token 0 is padding."""

    def __init__(self, vocabulary=50, width=32, depth=4, heads=4):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.encoder = Encoder(self.embedding, depth, heads)
        self.decoder = Decoder(self.embedding, depth, heads)

    def forward(self, source, target):
        mask = source != 0
        x, _ = self.decoder(target, self.encoder(source, mask), mask, {})
        return x @ self.embedding.weight.T


def main():
    torch.manual_seed(0)
    plain = Transformer()
    helper = PipelineHelper()
    spread = helper.make_parallel(copy.deepcopy(plain))
    for name in ("encoder", "decoder"):
        print(f"{name} layers:", *(layer._mp_gpu for layer in spread.get_submodule(name).layers))

    batch = torch.randint(1, 50, (16, 9)), torch.randint(1, 50, (16, 7))
    for model, (source, target) in [(plain, batch), (spread, helper.chunk_to(batch, helper.devices[0]))]:
        logits = model(source, target[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten()).backward()
    pairs = zip(plain.parameters(), spread.parameters(), strict=True)
    difference = max((ours.grad - theirs.grad.cpu()).abs().max().item() for ours, theirs in pairs)
    print(f"largest difference between the two paths' gradients: {difference:.1e}")


if __name__ == "__main__":
    main()
