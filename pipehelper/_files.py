"""Writing files so that a failure destroys nothing, and says why. Private."""

from __future__ import annotations

import glob
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ABANDONED_AFTER_SECONDS = 3600


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8. A file that is there already is replaced only once the new one is complete."""
    if _must_write_in_place(path):
        with write_errors(path, earlier=None):
            Path(path).write_text(text, encoding="utf-8")
    else:
        with replacing(Path(os.path.realpath(path))) as partial:
            partial.write_text(text, encoding="utf-8")


def _must_write_in_place(path: str | os.PathLike[str]) -> bool:
    """A rename would destroy a pipe or a device, ignore a read-only file, and fail in a read-only folder."""
    if os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):  # these name open descriptors
        return True
    target = Path(os.path.realpath(path))
    is_writable = all(os.access(entry, os.W_OK) for entry in (target, target.parent))
    return target.exists() and not (target.is_file() and is_writable)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a new name beside `target`, which takes its place in one step if the block succeeds."""
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):  # a recent one may belong to another process that is still writing
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                leftover.unlink()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with write_errors(target, earlier="file" if target.exists() else None):
            yield partial
            with suppress(OSError):
                shutil.copymode(target, partial)
            os.replace(partial, target)
    finally:
        with suppress(OSError):  # it is gone after a success, and after a failure the first error says more
            partial.unlink()
    with suppress(OSError):  # makes the rename survive a power cut, where the system allows it
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def write_errors(path: str | os.PathLike[str], earlier: str | None) -> Iterator[None]:
    """Raise a failed write as an `OSError` with the system's errno and the path that the user gave.

    When a write fails, `torch.save` still tries to end its archive, and the `RuntimeError` from that hides
    the `OSError`. So this looks through the errors that were being handled.

    Args:
        path: What the block writes.
        earlier: A noun for what was at that path and has survived, or None if nothing has.
    """
    callers = sys.exception()  # an error that the caller is handling has nothing to do with this write
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and cause is not callers:
            if isinstance(cause, OSError) and cause.errno is not None:
                outcome = f", but the earlier {earlier} is whole" if earlier else ""
                message = f"{os.strerror(cause.errno)}. Saving failed{outcome}"
                raise OSError(cause.errno, message, os.fspath(path)) from cause
            cause = cause.__context__ if isinstance(cause, RuntimeError) else None
        raise
