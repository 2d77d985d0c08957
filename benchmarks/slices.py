"""Time one long row in slices, against one device at a time: a training step, and the first token.

    python -m benchmarks.slices [--devices cuda:0,cuda:1] [--length 2048] [--rounds 9]

The model is a random Llama, in a checked pipeline as `parallelize` builds it. On CPUs the baseline has the
threads of one worker. Each figure is the median ratio of alternating runs in wall time, with its quartiles.
"""

from __future__ import annotations

import argparse
import copy
from functools import partial
from typing import Any

import torch

from benchmarks.generate import VOCABULARY, llama
from benchmarks.speed.check import TOLERANCE, Named, error, gradients
from benchmarks.speed.machine import as_one_worker, synchronize
from benchmarks.speed.timing import alternate, ratio, spread
from pipehelper import Pipeline


def train(pipe: Pipeline, ids: torch.Tensor) -> float:
    pipe.model.zero_grad()
    return pipe.forward_backward({"input_ids": ids, "labels": ids}).loss.item()


def first_token(pipe: Pipeline, ids: torch.Tensor, **options: Any) -> Any:
    output = pipe.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, **options)
    synchronize(pipe.plan.devices)
    return output


def first_logits(pipe: Pipeline, ids: torch.Tensor) -> Named:
    output = first_token(pipe, ids, output_logits=True, return_dict_in_generate=True)
    return [("logits", output.logits[0].cpu())]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", type=lambda text: text.split(","), help="by default, Pipeline's choice")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--slices", type=int, help="by default, Pipeline's choice")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    torch.manual_seed(0)
    plain, ids = llama(options.width, options.layers), torch.randint(3, VOCABULARY, (1, options.length))
    output = plain(input_ids=ids, labels=ids)
    output.loss.backward()
    expected = dict(gradients(plain)), {"logits": output.logits[:, -1].detach()}
    del output

    print("| | One device at a time, s | Speed-up |\n|---|---|---|")
    for title, run, optimizer in (("Training step", train, None), ("First token", first_token, "none")):
        pipes = {
            name: Pipeline(copy.deepcopy(plain), options.devices, optimizer=optimizer, check=True, **settings)
            for name, settings in {"whole": {"chunks": 1}, "sliced": {"slices": options.slices}}.items()
        }
        runs = {name: partial(run, pipe, ids) for name, pipe in pipes.items()}
        runs["whole"] = as_one_worker(runs["whole"], pipes["whole"].plan.devices)
        seconds = alternate(runs, options.rounds, warmup=2)
        for pipe in pipes.values():
            found = gradients(pipe.model) if run is train else first_logits(pipe, ids)
            if error(found, expected[run is not train]) > TOLERANCE:
                raise SystemExit(f"{title}: the result differs from the plain model's.")
            pipe.close()
        speed_up = ratio(seconds["whole"], seconds["sliced"])
        print(f"| {title} | {spread(seconds['whole']).median:.2f} | {speed_up:.2f} |", flush=True)


if __name__ == "__main__":
    main()
