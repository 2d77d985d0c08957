"""The demo's text, as tokens: its most common words, and single bytes for all the rest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

_WORDS = 1792  # with the 256 bytes, a vocabulary of 2048
_PIECE = re.compile(rb" ?[A-Za-z\x80-\xff]{1,24}| ?[^ ]")


class Corpus:
    """A text in any language. Its layout is dropped: every run of white space becomes one space."""

    def __init__(self, text: str) -> None:
        pieces = _PIECE.findall(" ".join(text.split()).encode())
        common = Counter(piece for piece in pieces if len(piece) > 1).most_common(_WORDS)
        self.vocabulary = [*(bytes([byte]) for byte in range(256)), *(word for word, _ in common)]
        ids = {piece: [number] for number, piece in enumerate(self.vocabulary)}
        self.tokens = torch.tensor([number for piece in pieces for number in ids.get(piece, piece)])

    def batch(self, rows: int, length: int) -> dict[str, Tensor]:
        """Passages from random places, and as labels the token that follows each. The text wraps around."""
        places = torch.randint(len(self.tokens), (rows, 1)) + torch.arange(length + 1)
        passages = self.tokens[places % len(self.tokens)]
        return {"ids": passages[:, :-1].contiguous(), "labels": passages[:, 1:].contiguous()}

    def decode(self, tokens: Iterable[int]) -> str:
        """Text that is safe to print: no broken characters, and no codes that a terminal would obey."""
        text = b"".join(self.vocabulary[token] for token in tokens).decode(errors="ignore")
        return "".join(filter(str.isprintable, text))


def help_topics() -> str:
    """The prose of what `help()` shows for Python's keywords, without code, tables and markup."""
    from pydoc_data.topics import topics  # some distributions leave it out, and --text still works there

    paragraphs = (paragraph.strip() for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (text for text in paragraphs if text[:1].isupper() and text.endswith(".") and ">>>" not in text)
    return re.sub(r'["*]', "", "\n".join(dict.fromkeys(prose)))
