"""Reading a user's text files. Private."""

from __future__ import annotations

import codecs
import os
import re
import unicodedata

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_PACKED = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b", b"{\\rtf")  # PDF, zip and Word, gzip, rich text
_NOT_TEXT = "Give a plain text file: unpack it, or save it as UTF-8 text."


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
