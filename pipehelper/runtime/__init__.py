"""Runs chunks through a placed model, on worker threads that take turns at each device. Private.

Start at `step.py`, which follows one call, `chunk.py`, which follows one chunk, and `layer_call.py`.
"""

from pipehelper._pickling import add_version_1_modules

add_version_1_modules()
