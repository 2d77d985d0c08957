"""Bridges to other libraries. Each depends on the core, never the reverse."""
