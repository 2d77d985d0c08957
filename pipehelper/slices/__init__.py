"""Cutting a causal model's rows along the sequence, so that one long row keeps all devices busy. Private.

Each slice is a chunk. It finds the keys and values of the slices before it in a `Store`, and in the backward
pass it leaves their gradients there. `calls/sliced.py` runs slices, and `check/slicer.py` decides when to.
"""
