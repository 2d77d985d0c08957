"""Reading a user's text files. Private."""

from __future__ import annotations

import math
import os
import re
import unicodedata

# Old code pages are left out: they are easily mistaken for each other, which garbles a text silently.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_MARKUP = ("%PDF-", "{\\rtf")  # documents that may be valid UTF-8


def read_text(path: str | os.PathLike[str], *, at_least: int = 1, max_bytes: int | None = None) -> str:
    """Return the same text however an editor saved it: no byte order mark, `\\n` line ends, composed accents.

    Args:
        path: A file in UTF-8, or in UTF-16 or UTF-32 with a byte order mark. It may be a pipe.
        at_least: The fewest characters that the caller can use.
        max_bytes: Use no more than this of a larger file.

    Raises:
        ValueError: The file cannot be read, is not text, or is too short. The message gives the remedy.
    """
    import charset_normalizer  # here, so that everything else runs without it

    name = repr(os.fspath(path))
    data = _read(os.path.expanduser(path), name, max_bytes)
    # Without a threshold, a text is not refused for looking untidy, as tables and logs do.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if match is None:
        raise ValueError(
            f"{name} is not text in UTF-8, or in UTF-16 with a byte order mark. Unpack it if it is an "
            "archive, or save it again as UTF-8 text, as in: iconv -f windows-1252 -t utf-8"
        )
    if "\0" in (text := str(match)):
        raise ValueError(
            f"{name} has NUL characters, as a binary file or UTF-16 without a byte order mark does. "
            "Remove them, or save it again as UTF-8 text."
        )
    if text.startswith(_MARKUP):
        raise ValueError(f"{name} is a formatted document. Save it as plain text, in UTF-8.")
    # Files that were joined have marks in the middle too, and DOS ends one with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    text = re.sub(r"\r\r?\n|\r", "\n", text)  # converting a file twice doubles its carriage returns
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
            return file.read() if max_bytes is None else _shortened(file.read(max_bytes + 2), max_bytes)
    except FileNotFoundError:
        raise ValueError(f"{name} does not exist. Check the path of the text file.") from None
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from None


def _shortened(data: bytes, size: int) -> bytes:
    """Cut where a character starts in every encoding, since half of one would make the text invalid."""
    if len(data) <= size:
        return data
    ends = range(size - size % 4, 0, -4)
    # What continues a character begins with 0x80 to 0xBF in UTF-8, and has 0xDC to 0xDF in UTF-16.
    inside = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)
    return data[: next((end for end in ends if not inside.match(data, end)), size - size % 4)]
