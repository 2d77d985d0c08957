"""The demo's text, as tokens: its most common words and signs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

RARE = 0
"""The token of every word that is not in the vocabulary."""

_VOCABULARY = 2560
# From Thai on, many scripts put no spaces between words, so there each character is a token.
_PIECE = re.compile(r" ?[^\W\u0e00-\U0010ffff]{1,24}| ?[^ ]")


class Corpus:
    """A text in any language. Its layout is dropped: every run of white space becomes one space."""

    def __init__(self, text: str) -> None:
        pieces = _PIECE.findall(" ".join(["", *text.split()]))
        self.vocabulary = ["", *(piece for piece, _ in Counter(pieces).most_common(_VOCABULARY - 1))]
        ids = {piece: number for number, piece in enumerate(self.vocabulary)}
        self.tokens = torch.tensor([ids.get(piece, RARE) for piece in pieces])

    def batch(self, rows: int, length: int) -> dict[str, Tensor]:
        """Passages from random places, and as labels the token that follows each. The text wraps around."""
        places = torch.randint(len(self.tokens), (rows, 1)) + torch.arange(length + 1)
        passages = self.tokens[places % len(self.tokens)]
        return {"ids": passages[:, :-1].contiguous(), "labels": passages[:, 1:].contiguous()}

    def decode(self, tokens: Iterable[int]) -> str:
        """Text that is safe to print: it has no codes that a terminal would obey."""
        text = "".join(self.vocabulary[token] for token in tokens)
        return "".join(filter(str.isprintable, text))


def help_topics() -> str:
    """The prose of what `help()` shows for Python's keywords, without code, tables and markup."""
    from pydoc_data.topics import topics  # some distributions leave it out, and --text still works there

    paragraphs = (paragraph.strip() for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (text for text in paragraphs if text[:1].isupper() and text.endswith(".") and ">>>" not in text)
    return re.sub(r'["*]', "", "\n".join(dict.fromkeys(prose)))
