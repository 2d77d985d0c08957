"""Whole workflows with the stock tools: as `device_map` runs them, and with pipehelper's one line."""
