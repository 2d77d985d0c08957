"""Reading a user's text files, and writing files so that a failure destroys nothing. Private."""

from __future__ import annotations

import codecs
import glob
import os
import re
import shutil
import sys
import time
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_PACKED = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b", b"{\\rtf")  # PDF, zip and Word, gzip, rich text
_NOT_TEXT = "Give a plain text file: unpack it, or save it as UTF-8 text."
_ABANDONED_AFTER_SECONDS = 3600


def read_text(path: str | os.PathLike[str], *, at_least: int = 1, max_bytes: int | None = None) -> str:
    """Return the same text however an editor saved it: no byte order mark, `\\n` line ends, composed accents.

    Args:
        path: A file in UTF-8, or in UTF-16 or UTF-32 with a byte order mark. It may be a pipe.
        at_least: The fewest characters that the caller can use.
        max_bytes: Read no more than this of a larger file.

    Raises:
        ValueError: The file cannot be read, is not text, or is too short. The message gives the remedy.
    """
    name = repr(os.fspath(path))
    data = _read(os.path.expanduser(path), name, max_bytes)
    text = _decode(data, name, whole=len(data) != max_bytes)
    # Files that were joined have marks in the middle too, and DOS ends one with Ctrl-Z.
    text = _unix_lines(text.replace("\ufeff", "").removesuffix("\x1a"))
    if not text.strip():
        raise ValueError(f"{name} is empty. Give a file with some text in it.")
    text = unicodedata.normalize("NFC", text)
    if len(text) < at_least:
        raise ValueError(
            f"{name} is too short: it has {len(text):,} of the {at_least:,} characters needed. "
            "Give a longer text."
        )
    return text


def _read(path: str, name: str, max_bytes: int | None) -> bytes:
    if os.path.isdir(path):
        raise ValueError(f"{name} is a folder. Name a text file in it.")
    try:
        with open(path, "rb") as file:
            return file.read(max_bytes)
    except FileNotFoundError:
        raise ValueError(f"{name} does not exist. Check the path of the text file.") from None
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from None


def _decode(data: bytes, name: str, whole: bool) -> str:
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "UTF-8")
    if data.startswith(_PACKED):
        raise ValueError(f"{name} is a document or an archive, not plain text. {_NOT_TEXT}")
    if b"\0" in data and encoding == "UTF-8":
        raise ValueError(f"{name} is a binary file, or UTF-16 without a byte order mark. {_NOT_TEXT}")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=whole)
    except UnicodeDecodeError as error:
        # Old code pages cannot be told apart, and a wrong guess would garble the text silently.
        line = 1 + _unix_lines(data[: error.start].decode(encoding, "replace")).count("\n")
        raise ValueError(
            f"{name} is not valid {encoding}: byte 0x{error.object[error.start]:02x} on line {line}. Save it "
            "as UTF-8, or convert it from its encoding, as in: iconv -f windows-1252 -t utf-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is a binary file. {_NOT_TEXT}")
    return text


def _unix_lines(text: str) -> str:
    return re.sub(r"\r\r?\n|\r", "\n", text)  # converting a file twice doubles its carriage returns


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
