"""Measurements of turns, for the `auto` schedule and for profiles."""
