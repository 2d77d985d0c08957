"""One command that tries pipehelper on real cards: `python -m benchmarks.gpu --output DIR`."""
