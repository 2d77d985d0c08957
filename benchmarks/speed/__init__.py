"""The speed harness. `python -m benchmarks.speed --help` lists its commands."""
