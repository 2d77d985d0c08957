"""Random programs and random calls on one pipeline, each against the unsplit model in float64.

The tests run a few hundred seeds. For more: `python -m tests.programs --cases 5000 --keep-going`.
"""
