"""How much each chunk's loss counts in the loss of the whole batch. Private.

This package works on batches and counts. It knows nothing of steps, threads or devices.
"""
