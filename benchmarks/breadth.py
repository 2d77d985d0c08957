"""Train every architecture that transformers or diffusers lists for a task across four virtual devices.

    python -m benchmarks.breadth [NAME ...] [--check [--tasks TASK ...] | --slices]
                                 [--results FILE [--failures]]

Each is compared with the whole batch on one device, in a process of its own. docs/architectures.md has the
method and the counts.

By default it runs five tasks without the check. The exit status is then 1 if any is silently wrong, or fewer
than 95% match. With --check it is 1 if any is silently wrong, or fewer than 90% of those whose rows are
independent overlap. With --slices it cuts the rows of causal models along the sequence, and the status is 1
if any is silently wrong, or raises.
"""

import argparse
import gc
import json
import os
import warnings
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # read at import; some default configurations name a hub model

import diffusers
import torch
import transformers

from pipehelper import schedules
from tests.breadth import cases
from tests.breadth.checked import Finding
from tests.breadth.isolation import DEVICES, attempt_checked, attempt_sliced, attempt_unchecked, isolated
from tests.breadth.models import TASKS, architectures
from tests.breadth.slices import Slicing
from tests.breadth.trial import CHUNKS, Outcome, Verdict

TARGET, OVERLAP_TARGET = 0.95, 0.9
MATCHING = (Verdict.MATCHES, Verdict.SERIAL)
COUNTED = {
    "ran": lambda one: one.verdict != Verdict.LEFT_OUT,
    "matched": lambda one: one.verdict == Verdict.MATCHES,
    "silently wrong": lambda one: one.verdict == Verdict.WRONG,
    "raised": lambda one: one.verdict == Verdict.RAISED,
    "rows independent": lambda one: one.independent,
    "of those, overlap": lambda one: one.independent and one.overlapped,
    "overlap although rows are not independent": lambda one: one.overlapped and not one.independent,
    "left out": lambda one: one.verdict == Verdict.LEFT_OUT,
}


def warm_up(check):
    """Do once what every child would repeat: the common imports, and the search for a schedule."""
    for name in ("LlamaModel", "BertModel"):
        getattr(transformers, name)
    if check:
        for name in ("UNet2DConditionModel", "FluxTransformer2DModel"):
            getattr(diffusers, name)
    schedules.auto(range(len(DEVICES)), CHUNKS, schedules.Costs())
    gc.freeze()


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
        "Use fewer than four stages": lambda outcome: 0 < len(set(outcome.path)) < len(DEVICES),
    }.items():
        names = [name for name, outcome in outcomes.items() if holds(outcome)]
        print(f"{title} ({len(names)}): {', '.join(names)}")
    return matched >= TARGET * ran > 0 and not totals[Verdict.WRONG]


def summarise_checked(findings):
    """The same for `--check`. The findings are keyed `task/class`, since a class may serve two tasks."""
    columns = {}
    for key, finding in findings.items():
        columns.setdefault(key.split("/")[0], []).append(finding)
    columns["all"] = list(findings.values())
    counts = {title: [sum(map(holds, one)) for one in columns.values()] for title, holds in COUNTED.items()}
    print("\n" + ", ".join(f"{one.__name__} {one.__version__}" for one in (transformers, diffusers, torch)))
    print("\n| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for title, numbers in counts.items():
        print("|", " | ".join(map(str, [title, *numbers])), "|")
    independent, overlap = counts["rows independent"][-1], counts["of those, overlap"][-1]
    share = overlap / max(independent, 1)
    print(f"\n{overlap} of the {independent} with independent rows overlap ({share:.1%}).")
    for title, holds in {
        "Silently wrong": COUNTED["silently wrong"],
        "Raised": COUNTED["raised"],
        "Independent rows, but no overlap": lambda one: one.independent and not one.overlapped,
    }.items():
        keys = [key for key, finding in findings.items() if holds(finding)]
        print(f"{title} ({len(keys)}): {', '.join(keys)}")
    ran, wrong = counts["ran"][-1], counts["silently wrong"][-1]
    return ran > 0 and not wrong and overlap >= OVERLAP_TARGET * independent


def summarise_sliced(reports):
    """The same for `--slices`."""
    ran = {name: one for name, one in reports.items() if one.verdict != Verdict.LEFT_OUT}
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}\n")
    print(f"{len(ran)} of {len(reports)} causal models run unpipelined.")
    for case, count in Counter(case for one in ran.values() for case in one.sliced).items():
        print(f"Sliced, {case}: {count}")
    unsliced = [one for one in ran.values() if "one row" not in one.sliced]
    for cause, count in Counter(next(iter(one.causes), "No cause.") for one in unsliced).most_common():
        print(f"Not sliced ({count}): {cause}")
    faulty = [name for name, one in ran.items() if one.verdict != Verdict.MATCHES]
    print(f"Silently wrong, or raised ({len(faulty)}): {', '.join(faulty)}")
    return bool(ran) and not faulty


def run_sliced(name):
    report = isolated(attempt_sliced, name)
    print(f"{name}: {report.verdict}", report.detail, report.sliced, *report.causes, sep="  ", flush=True)
    return report


def run_unchecked(name):
    outcome = isolated(attempt_unchecked, name)
    print(f"{name}: {outcome.verdict}", outcome.detail, *outcome.warnings, sep="  ", flush=True)
    return outcome


def run_checked(key):
    finding = isolated(attempt_checked, *key.split("/"))
    words = [f"{key}: {finding.verdict}"]
    if finding.verdict != Verdict.LEFT_OUT:
        words.append("independent rows" if finding.independent else "dependent rows")
        words.append("overlaps" if finding.overlapped else "no overlap")
    print(", ".join(words), finding.detail, *finding.fallbacks, sep="  ", flush=True)
    return finding


def is_settled(report):
    """Whether `--failures` skips it."""
    lacks_overlap = isinstance(report, Finding) and report.independent and not report.overlapped
    return report.verdict == Verdict.MATCHES and not lacks_overlap


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="only classes whose names contain one of these"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--slices", action="store_true", help="use slices=4, on causal models")
    modes.add_argument("--check", action="store_true", help=f"use check=True, on {', '.join(cases.TASKS)}")
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=[*cases.TASKS, *TASKS, "all"],
        metavar="TASK",
        help=f"with --check, only these tasks; also {', '.join(TASKS)}, or all",
    )
    parser.add_argument("--results", type=Path, help="a JSON file of outcomes, to read and bring up to date")
    parser.add_argument(
        "--failures",
        action="store_true",
        help="skip those that match in that file, and overlap if they should",
    )
    return parser


def main():
    parser = make_parser()
    options = parser.parse_args()
    if options.tasks and not options.check:
        parser.error("--tasks needs --check")
    if options.check:
        tasks = [*cases.TASKS, *TASKS] if "all" in (options.tasks or ()) else options.tasks or cases.TASKS
        listed = [f"{task}/{name}" for task in tasks for name in cases.classes(task)]
        kind, run, summary = Finding, run_checked, summarise_checked
    elif options.slices:
        listed = [name for name, (task, _) in architectures().items() if task == "causal"]
        kind, run, summary = Slicing, run_sliced, summarise_sliced
    else:
        listed, kind, run, summary = list(architectures()), Outcome, run_unchecked, summarise
    keys = [key for key in listed if any(part in key.split("/")[-1] for part in options.names or [""])]
    if not keys:
        parser.error(f"no class has {' or '.join(options.names)} in its name")
    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    reports = {key: kind(**kept[key]) for key in listed if key in kept}

    torch.set_num_threads(1)
    for library in (transformers, diffusers):
        library.logging.set_verbosity(library.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warm_up(options.check)
    for key in keys:
        if options.failures and key in reports and is_settled(reports[key]):
            continue
        reports[key] = run(key)
        if options.results:
            kept[key] = vars(reports[key])
            options.results.write_text(json.dumps(kept, indent=1))
    raise SystemExit(not summary(reports))


if __name__ == "__main__":
    main()
