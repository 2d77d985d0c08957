"""Train every architecture that transformers lists for five tasks across four virtual devices.

    python -m benchmarks.breadth [NAME ...] [--results FILE [--failures]]

Each is compared with the whole batch on one device, in a process of its own. docs/architectures.md has the
method and the count. The exit status is 1 if any is silently wrong, or fewer than 95% match.
"""

import argparse
import copy
import dataclasses
import gc
import json
import multiprocessing
import os
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # read at import; some default configurations name a hub model

import torch
import transformers

from pipehelper import schedules
from tests import vdev
from tests.breadth.models import TASKS, DoesNotRun, architectures, build
from tests.breadth.trial import CHUNKS, Outcome, Verdict, trial

DEVICES, TARGET, PATIENCE = 4, 0.95, 120
MATCHING = (Verdict.MATCHES, Verdict.SERIAL)


def attempt(name, report):
    """In the child. Each report stands unless a later one follows, so a crash is put down to its phase."""
    vdev.install(DEVICES)  # not before the fork: it starts autograd's threads
    report(Outcome(Verdict.LEFT_OUT, "it crashed or hung"))
    try:
        model, batch = build(name)
    except DoesNotRun as error:
        return report(Outcome(Verdict.LEFT_OUT, str(error)))
    report(Outcome(Verdict.RAISED, "it crashed or hung"))
    devices = [f"vdev:{index}" for index in range(DEVICES)]
    try:
        outcome = trial(copy.deepcopy(model), batch, devices)
        if outcome.verdict is Verdict.WRONG:  # rounding that tips one ReLU can move a gradient by percents
            batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
            if (exact := trial(model.double(), batch, devices)).verdict is not Verdict.WRONG:
                outcome = dataclasses.replace(exact, detail=f"in float64; in float32, {outcome.detail}")
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)
        place = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in where[:-6:-1])
        return report(Outcome(Verdict.RAISED, f"{type(error).__name__}: {error} ({place})"))
    del model
    gc.collect()  # some races show only when memory is freed
    if races := vdev.take_races():
        outcome = dataclasses.replace(outcome, verdict=Verdict.WRONG, detail=races[0])
    return report(outcome)


def warm_up():
    """Do once what every child would repeat: the common imports, and the search for a schedule."""
    for name in ("LlamaModel", "BertModel"):
        getattr(transformers, name)
    schedules.auto(range(DEVICES), CHUNKS, schedules.Costs())
    gc.freeze()


def isolated(name):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=attempt, args=(name, sender.send))
    child.start()
    child.join(PATIENCE)
    child.kill()
    outcomes = []
    while receiver.poll():
        outcomes.append(receiver.recv())
    if not outcomes:
        raise SystemExit("The virtual devices could not be installed.")
    return outcomes[-1]


def summarise(outcomes):
    """Print the table, and say whether the target is met."""
    tasks = architectures()
    counts = Counter((tasks[name][0], outcome.verdict) for name, outcome in outcomes.items())
    totals = Counter(outcome.verdict for outcome in outcomes.values())
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}\n")
    print("| |", " | ".join(TASKS), "| all |\n|---|" + "--:|" * (len(TASKS) + 1))
    for verdict in Verdict:
        print(
            "|", " | ".join(map(str, [verdict, *(counts[t, verdict] for t in TASKS), totals[verdict]])), "|"
        )
    ran, matched = len(outcomes) - totals[Verdict.LEFT_OUT], sum(totals[verdict] for verdict in MATCHING)
    print(f"\n{matched} of the {ran} that run unpipelined match ({matched / max(ran, 1):.1%}).")
    for title, holds in {
        "Copy an untied weight at each step": lambda outcome: outcome.misplaced,
        "Visit a stage again": lambda outcome: len(set(outcome.path)) < len(outcome.path),
        "Use fewer than four stages": lambda outcome: 0 < len(set(outcome.path)) < DEVICES,
    }.items():
        names = [name for name, outcome in outcomes.items() if holds(outcome)]
        print(f"{title} ({len(names)}): {', '.join(names)}")
    return matched >= TARGET * ran > 0 and not totals[Verdict.WRONG]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="only classes whose names contain one of these"
    )
    parser.add_argument("--results", type=Path, help="a JSON file of outcomes, to read and bring up to date")
    parser.add_argument("--failures", action="store_true", help="skip those that match in that file")
    options = parser.parse_args()
    names = [name for name in architectures() if any(part in name for part in options.names or [""])]
    if not names:
        parser.error(f"no class has {' or '.join(options.names)} in its name")
    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    outcomes = {name: Outcome(**fields) for name, fields in kept.items() if name in architectures()}

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warm_up()
    for name in names:
        if options.failures and name in outcomes and outcomes[name].verdict == Verdict.MATCHES:
            continue
        outcomes[name] = outcome = isolated(name)
        print(f"{name}: {outcome.verdict}", outcome.detail, *outcome.warnings, sep="  ", flush=True)
        if options.results:
            options.results.write_text(
                json.dumps({key: vars(one) for key, one in outcomes.items()}, indent=1)
            )
    raise SystemExit(not summarise(outcomes))


if __name__ == "__main__":
    main()
