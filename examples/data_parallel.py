"""Train a small language model on one pipeline, or on several that share each batch.

    python examples/data_parallel.py
    torchrun --nproc-per-node 2 examples/data_parallel.py

Both print the same losses. Given `--checkpoint FILE`, a run that was stopped goes on where it was.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional

from pipehelper import ConstantBatchSize, Pipeline, load_checkpoint, save_checkpoint

SYMBOLS, WIDTH, LENGTH = 32, 32, 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, ids):
        x = self.embed(ids)
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def compute_loss(model, batch):
    return functional.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


def counting(rows):
    """Rows that count upwards. They are scored up to different lengths, so replicas' shares differ."""
    ids = (torch.randint(SYMBOLS, (rows, 1)) + torch.arange(LENGTH)) % SYMBOLS
    unscored = torch.arange(LENGTH) > torch.randint(LENGTH, (rows, 1))
    return torch.utils.data.StackDataset(ids=ids, labels=((ids + 1) % SYMBOLS).masked_fill(unscored, -100))


def own_devices():
    """This process's share of the machine's accelerators, or None for the default."""
    processes, index = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "LOCAL_RANK"))
    each = torch.accelerator.device_count() // processes
    return range(index * each, (index + 1) * each) if processes > 1 and each else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from, and to save each step to")
    checkpoint = parser.parse_args().checkpoint

    group, rank, replicas = None, 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        group, rank, replicas = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    data, model = counting(240), Model()
    pipe = Pipeline(model, own_devices(), chunks=2, process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    sizes = ConstantBatchSize(24, micro_batch_size=1, data_parallel_size=replicas)
    state = {"model": model, "optimizer": optimizer, "sizes": sizes}
    if checkpoint and checkpoint.exists():
        load_checkpoint(checkpoint, **state)

    for batch in sizes.loader(data, rank=rank):
        loss = pipe.forward_backward(batch, compute_loss).loss
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sizes.step()
        if rank == 0:
            print(f"{sizes.consumed_samples:4} samples: loss {loss:.4f}")
            if checkpoint:
                save_checkpoint(checkpoint, **state)

    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
