"""Tests of the virtual devices themselves."""
