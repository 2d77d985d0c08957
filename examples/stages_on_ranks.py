"""Train the model of data_parallel.py with one stage on each rank. It prints the same losses.

torchrun --nproc-per-node 2 examples/stages_on_ranks.py
"""

import argparse
from contextlib import suppress

import torch
from data_parallel import Model, compute_loss, counting
from torch import distributed as dist

from pipehelper import ConstantBatchSize
from pipehelper.integrations.distributed import Stages, load, save


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", help="a folder to resume from, and to save each step to")
    checkpoint = parser.parse_args().checkpoint
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun")
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")

    torch.manual_seed(0)
    data, model = counting(240), Model()
    sizes = ConstantBatchSize(24, micro_batch_size=6)
    loader = sizes.loader(data)  # every rank reads the whole batch
    stages = Stages(model, next(iter(loader)), compute_loss, chunks=sizes.num_microbatches)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    state = {"model": stages, "optimizer": optimizer, "sizes": sizes}
    if checkpoint:
        with suppress(FileNotFoundError):
            load(checkpoint, **state)

    for batch in loader:
        loss = stages.forward_backward(batch).loss
        stages.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        sizes.step()
        if dist.get_rank() == 0:
            print(f"{sizes.consumed_samples:4} samples: loss {loss:.4f}")
        if checkpoint:
            save(checkpoint, **state)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
