"""Text as a pretrained model's tokens."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pyro_vbc.data.tables.columns.text import Text


@dataclass(frozen=True)
class Tokens(Text):
    """A row's slots hold its token ids plus 1, padded with zeros to `length`."""

    kind = "tokens"

    length: int = 0
    tokenizer: str = field(default="", repr=False)
    """The model's tokenizer.json, so that the run needs no download."""
    prompt: str = ""
    """What the model expects before each text."""
    keeps_end: bool = False
    """Whether a text that is too long loses its start, and not its end."""

    @property
    def slots(self) -> int:
        return self.length

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.tokenizer)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.length, direction="left" if self.keeps_end else "right")
        return tokenizer

    def encode_texts(self, texts: list[str]) -> sparse.csr_array:
        ids = np.full((len(texts), self.length), -1, np.float32)
        prompted = [self.prompt + text for text in texts]
        for row, tokens in zip(ids, self._tokenizer.encode_batch(prompted), strict=True):
            row[: len(tokens)] = tokens.ids
        return sparse.csr_array(ids + 1)

    def describe(self) -> str:
        return f"text, as embeddings of up to {self.length} tokens"
