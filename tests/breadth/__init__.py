"""Tiny models of real architectures, shared by benchmarks/breadth.py and the tests."""
