"""Pipeline parallelism in one process, for unmodified PyTorch models."""
