"""Runs chunks through a placed model, on worker threads that take turns at each device. Private.

Start at `step.py`, which follows one call, and `passage.py`, which follows one chunk.
"""
