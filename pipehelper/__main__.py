"""Lets `python -m pipehelper` stand in for the `pipehelper` command."""

import sys

from pipehelper.cli import main

if __name__ == "__main__":
    sys.exit(main())
