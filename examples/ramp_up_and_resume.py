"""Train with a batch size that ramps up, saving as it goes. Stop it at any time, and run it again to resume.

    python examples/ramp_up_and_resume.py run.pt --steps 10
    python examples/ramp_up_and_resume.py run.pt --steps 30

The two runs print the losses that one run of 30 steps would. The task is to continue arithmetic sequences.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from pipehelper import Chunks, Pipeline, RampUpBatchSize, load_checkpoint, save_checkpoint

VOCABULARY, WIDTH, LENGTH, MICRO_BATCH = 16, 32, 8, 4


class Model(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


def sequences():
    starts, strides = torch.cartesian_prod(torch.arange(VOCABULARY), torch.arange(1, 4)).T[..., None]
    return (starts + strides * torch.arange(LENGTH + 1)) % VOCABULARY


def next_token_loss(model, ids):
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def train(path, steps, devices=None):
    torch.manual_seed(0)
    with torch.device("meta"):  # the pipeline gives each layer its weights on its own device
        model = Model()
    with Pipeline(model, devices) as pipe:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        sizes = RampUpBatchSize(16, MICRO_BATCH, start=4, increment=4, samples=24)
        run = {"model": model, "optimizer": optimizer, "sizes": sizes}
        step = load_checkpoint(path, **run)["step"] if path.exists() else 0

        loader = sizes.loader(sequences(), shuffle=True)
        while step < steps:
            for batch in loader:  # what is left of an epoch
                optimizer.zero_grad()
                # Chunks keep their size and grow in number, so under 1F1B's limit memory stays flat.
                result = pipe.forward_backward(Chunks(batch.split(MICRO_BATCH)), next_token_loss)
                optimizer.step()
                sizes.step()
                step += 1
                save_checkpoint(path, **run, step=step)
                print(f"step {step}: {len(batch)} rows, loss {result.loss.item():.6f}")
                if step == steps:
                    break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="the file to save to, and to resume from if it exists")
    parser.add_argument("--steps", type=int, default=30, help="the step to stop at")
    arguments = parser.parse_args()
    train(arguments.checkpoint, arguments.steps)
