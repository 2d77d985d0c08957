"""Estimate or measure the work and the memory of each part of a model."""
