"""Tiny models of every transformers architecture, shared by benchmarks/breadth.py and the tests."""
