"""Time `pipe.generate` against the plain model, and see whether cutting the batch would pay.

    python -m benchmarks.generate [--devices cuda:0,cuda:1] [--rounds 15]

The model is a random Llama. The plain one runs whole on the first device. "2 parts" and "4 parts" decode
equal parts of the batch at once, each on a thread of its own. Each figure is the median ratio of alternating
runs in wall time, with its quartiles: below 1 is faster.
"""

import argparse
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import transformers

from benchmarks.speed.timing import alternate, ratio, spread
from pipehelper import Pipeline

PARTS, PROMPT, NEW_TOKENS, VOCABULARY = (2, 4), 32, 16, 8192
BOUND = 1.05


def llama(width, layers):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(1, width // 64),
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config).eval()


def decode(generate, device, ids):
    """Copying the tokens to the host also waits for the devices."""
    ids = ids.to(device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()


def measure(plain, pipe, rows, rounds):
    ids, first = torch.randint(3, VOCABULARY, (rows, PROMPT)), pipe.plan.devices[0]
    threads = torch.get_num_threads()

    def in_parts(pool, count):
        def part(ids):
            torch.set_num_threads(max(1, threads // count))  # the parts share the cores that the whole uses
            return decode(pipe.model.generate, first, ids)

        tokens = list(pool.map(part, ids.chunk(count)))
        torch.set_num_threads(threads)
        return tokens

    with ThreadPoolExecutor(max(PARTS)) as pool:
        runs = {"plain": partial(decode, plain.generate, first, ids)}
        runs["pipe"] = partial(decode, pipe.generate, first, ids)
        runs |= {count: partial(in_parts, pool, count) for count in PARTS if count <= rows}
        if not torch.equal(runs["plain"](), runs["pipe"]()):
            raise SystemExit("pipe.generate and the plain model gave different tokens")
        return alternate(runs, rounds, warmup=1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", type=lambda text: text.split(","), help="by default, Pipeline's choice")
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    print("| Width | Rows | Plain, ms | `pipe.generate` / plain |", *(f"{n} parts / whole |" for n in PARTS))
    print("|---" * (4 + len(PARTS)) + "|")
    worst = 0.0
    for width in options.widths:
        torch.manual_seed(0)
        plain = llama(width, options.layers)
        with Pipeline(copy.deepcopy(plain), options.devices, optimizer="none") as pipe:
            plain.to(pipe.plan.devices[0])
            for rows in options.rows:
                seconds = measure(plain, pipe, rows, options.rounds)
                overhead = ratio(seconds["pipe"], seconds["plain"])
                worst = max(worst, overhead.median)
                cells = [width, rows, f"{1000 * spread(seconds['plain']).median:.0f}", f"{overhead:.2f}"]
                cells += [f"{ratio(seconds[n], seconds['pipe']):.2f}" if n in seconds else "" for n in PARTS]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\nAt worst {worst:.2f} times the plain model's time; the bound is {BOUND}.")


if __name__ == "__main__":
    main()
