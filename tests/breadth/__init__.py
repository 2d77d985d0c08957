"""Tiny models of transformers' and diffusers' architectures, shared by benchmarks/breadth.py and the tests."""
