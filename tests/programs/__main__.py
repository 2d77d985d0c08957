"""Compare random programs on a pipeline with the unsplit model."""

import argparse
import gc
import re
import sys
import time
import traceback
from collections import defaultdict

import torch

from tests import vdev
from tests.programs.compare import check
from tests.programs.generator import generate
from tests.programs.shrink import shrink

ACCELERATORS = [f"vdev:{index}" for index in range(4)]


def headline(error):
    """The first line of an error, without the numbers and the devices that differ from seed to seed."""
    line = re.sub(r"vdev:\d|\bcpu\b", "DEVICE", str(error).partition("\n")[0])
    return f"{type(error).__name__}: {re.sub(r'[0-9]+', 'N', line)[:100]}"


def fails_with(message, case):
    try:
        check(case, ACCELERATORS)
    except Exception as error:
        return headline(error) == message
    return False


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep-going", action="store_true", help="list all failing seeds, by their error")
    parser.add_argument("--show", action="store_true", help="print the cases, and do not run them")
    parser.add_argument("--shrink", action="store_true", help="print each failing case in a smaller form")
    return parser.parse_args()


def main():
    options = parse_arguments()
    cases = map(generate, range(options.first, options.first + options.cases))
    if options.show:
        print(*cases, sep="\n\n")
        return
    torch.set_num_threads(1)
    vdev.install(8)
    failures, dropped, start = defaultdict(list), [], time.perf_counter()
    for case in cases:
        gc.freeze()  # spares the collection after each case a walk over torch
        try:
            if not check(case, ACCELERATORS):
                dropped.append(case.seed)
        except Exception as error:
            message = headline(error)
            failures[message].append(case.seed)
            if not options.keep_going:
                traceback.print_exc()
            if options.shrink:
                case = shrink(case, lambda smaller, message=message: fails_with(message, smaller))
            if options.shrink or not options.keep_going:
                print(f"\n{message}\n{case}", flush=True)
            if not options.keep_going:
                sys.exit(1)
    for message, seeds in sorted(failures.items(), key=lambda item: -len(item[1])):
        print(f"{len(seeds)} x {message}\n    seeds {' '.join(map(str, seeds))}")
    failed, seconds = sum(map(len, failures.values())), time.perf_counter() - start
    print(f"{options.cases} cases in {seconds:.0f} s: {failed} failed, {len(dropped)} invalid {dropped}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
