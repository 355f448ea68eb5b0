"""A text for each graph, as tokens."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from graphtrain.errors import import_extra
from graphtrain.models.pretrained import Backbone, load_tokenizer
from graphtrain.schema import TextSpec

MOST_WORDS = 20_000
# A word, a mark, or a character of a script that is written without spaces.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_UNKNOWN, _FIRST_WORD = 1, 2


@dataclass(frozen=True)
class TextInput:
    """Tokens come from a vocabulary of our own, or from a pretrained model's tokenizer."""

    column: str
    max_tokens: int
    words: list[str]
    backbone: Backbone | None = None
    # As the tokenizers library saves it.
    tokenizer: str | None = None

    @classmethod
    def fit(cls, column: str, texts: Iterable[str | None], spec: TextSpec) -> Self:
        if spec.encoder is None:
            counts = Counter(word for text in texts for word in dict.fromkeys(_words(text)[: spec.max_tokens]))
            # Words of one text alone stay unknown, which teaches the model what an unknown word is.
            return cls(column, spec.max_tokens, [word for word, count in counts.most_common(MOST_WORDS) if count > 1])
        backbone = Backbone.named(spec.encoder, "text.encoder", spec.finetune)
        tokenizer, limit = load_tokenizer(backbone)
        return cls(column, min(spec.max_tokens, limit), [], backbone, tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def vocabulary_size(self) -> int:
        return _FIRST_WORD + len(self.words)

    @cached_property
    def _index(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words, _FIRST_WORD)}

    @cached_property
    def _pretrained(self) -> Any:
        tokenizer = import_extra("tokenizers", "hf", "A pretrained encoder").Tokenizer.from_str(self.tokenizer)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_tokens)
        return tokenizer

    def tokens(self, text: str | None) -> tuple[list[int], bool]:
        """The ids, and whether the text was cut short."""
        # What pandas leaves in an empty cell arrives as "nan".
        if not (text and text.strip()) or text == "nan":
            return [], False
        if self.tokenizer is not None:
            encoding = self._pretrained.encode(text)
            return encoding.ids, bool(encoding.overflowing)
        words = _words(text)
        return [self._index.get(word, _UNKNOWN) for word in words[: self.max_tokens]], len(words) > self.max_tokens

    def arrays(self, texts: Iterable[str | None]) -> dict[str, np.ndarray]:
        """Padded to the longest."""
        rows = [self.tokens(text)[0] for text in texts]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        ids = np.zeros(mask.shape, dtype=np.int64)
        ids[mask] = [token for row in rows for token in row]
        return {"input_ids": ids, "attention_mask": mask}


def _words(text: str | None) -> list[str]:
    return _TOKEN.findall(unicodedata.normalize("NFKC", text or "").casefold())
