"""The `pipehelper` command. Private.

Each subcommand is a module of this package with `add_arguments(parser)` and `run(args) -> int`. It is
imported only when chosen, so that a command which needs no torch does not wait for it.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from pipehelper._version import __version__

COMMANDS = {
    "demo": "train a small model in a pipeline and check it against one device",
    "schedule": "draw a schedule's timeline, or compare all schedules",
    "workload": "list a rank's sends, receives, broadcasts and compute for one step",
    "plan": "show where a model's layers would go and how much memory they need",
    "doctor": "check this machine's devices and links, for a bug report",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see '{self.prog} --help')")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 2, after one line on stderr, for a user's mistake."""
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()  # a closed pipe must show here, not while Python shuts down
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # what a shell reports for SIGPIPE
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError) as error:
        print("pipehelper: error:", *str(error).split(), file=sys.stderr)
        return 2


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(prog="pipehelper", description="Pipeline parallelism in one process.")
    parser.add_argument("--version", action="version", version=f"pipehelper {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    # No option before the command takes a value, so the first plain word is the command.
    chosen = next((word for word in argv if not word.startswith("-")), None)
    module = None
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    try:
        args = parser.parse_args(_attach_negatives(argv))
    except SystemExit as stop:  # --help and --version
        return int(stop.code or 0)
    if module is None:
        parser.print_help()
        return 0
    return module.run(args)


def _attach_negatives(argv: list[str]) -> list[str]:
    """Join a value such as `-1,2` to its option, or argparse would take it for another option."""
    words: list[str] = []
    for word in argv:
        if words and re.match(r"-[\d.]", word) and re.fullmatch(r"--[\w-]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words
