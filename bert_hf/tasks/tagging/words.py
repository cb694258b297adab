"""Texts as a tagger reads them: their words, the token that answers for each, and the windows of a long text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import regex
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from bert_hf.data.ragged import IGNORED, RaggedColumn, flatten, positions_in, starts_of, to_arrow
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.tokenizer import text_backend
from bert_hf.model.windows import overlapping_count, overlapping_span

ANY_LENGTH = 10**9  # tokens
Spans = list[tuple[int, int]]  # where each word of a text starts and ends, in characters

# For a tagger whose tokenizer does not split words itself: as for BERT, each mark and Chinese character is one.
_ALONE = r"\p{P}!-/:-@\[-`{-~\p{Han}"
_WORD = rf"[{_ALONE}]\p{{M}}*|[^\s{_ALONE}]+"
_CLOSING = frozenset(".,;:!?)]")
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 2000, 20_000


def find_words(text: str, pattern: str | None = None) -> Spans:
    return [match.span() for match in regex.finditer(pattern or _WORD, text)]


def as_text(words: Sequence[str]) -> tuple[str, Spans]:
    """The words as they would be written, since to most tokenizers "," and " ," are different tokens."""
    spans: Spans = []
    parts, end = [], 0
    for before, word in zip(["", *words], words, strict=False):
        gap = "" if not spans or word in _CLOSING and before[-1:].isalnum() else " "
        parts += [gap, word]
        spans.append((end + len(gap), end := end + len(gap) + len(word)))
    return "".join(parts), spans


@dataclass
class Words:
    """Tokens and words are numbered through all texts. Each token is a target in just one window."""

    windows: TokenizedRows
    counts: np.ndarray  # [texts]: the words in each
    first_tokens: np.ndarray  # [words]; for a word that the tokenizer erased, its neighbour's
    is_erased: np.ndarray  # [words]
    words_of_tokens: np.ndarray  # [tokens]
    _is_target: np.ndarray  # [tokens of the windows]
    _ids: np.ndarray  # [tokens]
    _breaks: np.ndarray  # [texts]: the token after each text's last

    @torch.no_grad()
    def through(self, model: Any, work: Callable[..., Tensor], logits: np.ndarray | None = None) -> np.ndarray:
        """What `work` gives for each token, from the model's `WholeWords` of the texts and from the `logits`."""
        parts, logits = [], np.zeros((len(self._ids), 0), np.float32) if logits is None else logits
        groups = np.split(self._breaks, np.flatnonzero(np.diff(self._breaks // _TOKENS_AT_ONCE)) + 1)
        for start, breaks in zip([0, *(group[-1] for group in groups)], groups, strict=False):
            ids, given = (  # with a separator after each text
                torch.from_numpy(np.insert(values[start : breaks[-1]], breaks - start, filler, 0)).to(model.device)
                for values, filler in ((self._ids, model.config.sep_token_id), (logits, 0))
            )
            found = work(model.spelling(ids.long()), given).cpu().numpy()
            parts.append(np.delete(found, breaks - start + np.arange(len(breaks)), 0))
        return np.concatenate(parts)

    def final_logits(self, model: Any, of_the_encoder: np.ndarray) -> np.ndarray:
        """What the model's `forward` makes of its encoder's logits."""
        if getattr(model, "spelling", None) is None:
            return of_the_encoder
        return self.through(
            model, lambda words, logits: words.decode(model.with_word_path(logits, words), model.config), of_the_encoder
        )

    def tags_of_tokens(self, of_words: np.ndarray, within_a_word: np.ndarray) -> np.ndarray:
        """Every token gets one, so that `predict` may split a word where the data did not."""
        tags = of_words[self.words_of_tokens]
        is_later = np.arange(len(tags)) > self.first_tokens[self.words_of_tokens]
        return np.where(is_later, within_a_word[tags], tags)

    def with_targets(self, of_tokens: np.ndarray) -> TokenizedRows:
        targets = np.full(len(self._is_target), IGNORED)
        targets[self._is_target] = of_tokens
        return replace(self.windows, targets=_column(targets, self.windows.lengths))

    def by_text(self, of_words: Sequence) -> list:
        return [
            of_words[start : start + count] for start, count in zip(starts_of(self.counts), self.counts, strict=True)
        ]


class WordTokenizer:
    """`length` is the most tokens in a window, special tokens included."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        self.backend, self.length = text_backend(tokenizer), length
        self.opening, self.closing = tokenizer.cls_token_id, tokenizer.sep_token_id

    def __call__(self, texts: Sequence[str], spans: Sequence[Spans]) -> Words:
        """Each text must have a word."""
        ids, lengths, offsets = self._encode(texts)
        counts = np.array(list(map(len, spans)))
        bases = starts_of(np.array([len(text) + 1 for text in texts]))  # so that all texts are searched at once
        token_starts, token_ends = (offsets + bases.repeat(lengths)[:, None]).T
        word_starts, word_ends = (np.array(list(chain.from_iterable(spans))) + bases.repeat(counts)[:, None]).T

        last_tokens, last_words = (lengths.cumsum() - 1).repeat(counts), (counts.cumsum() - 1).repeat(lengths)
        first_tokens = np.maximum.accumulate(token_ends).searchsorted(word_starts, "right").clip(max=last_tokens)
        is_erased = (token_starts[first_tokens] >= word_ends) | (token_ends[first_tokens] <= word_starts)
        words_of_tokens = word_ends.searchsorted(token_starts, "right").clip(max=last_words)
        windows, is_target = self._windows(ids, lengths)
        return Words(windows, counts, first_tokens, is_erased, words_of_tokens, is_target, ids, lengths.cumsum())

    def _encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Flat ids, each text's number of them, and [tokens, 2] offsets. A text that is all erased gets a separator."""
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encodings = self.backend.encode_batch(texts[start : start + _TEXTS_AT_ONCE], add_special_tokens=False)
            offsets = chain.from_iterable(chain.from_iterable(found.offsets or [(0, 0)] for found in encodings))
            ids, lengths = flatten([found.ids or [self.closing] for found in encodings])
            parts.append((ids, lengths, np.fromiter(offsets, np.int64).reshape(-1, 2)))
        ids, lengths, places = map(np.concatenate, zip(*parts, strict=True))
        return ids, lengths, places

    def _windows(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[TokenizedRows, np.ndarray]:
        """Windows overlap, so that no token is answered for at an edge where its text goes on."""
        counts = overlapping_count(lengths, self.length)
        starts, lengths = starts_of(lengths).repeat(counts), lengths.repeat(counts)
        first, own_start, own_size = overlapping_span(positions_in(counts), lengths, counts.repeat(counts), self.length)

        framed = lengths.clip(max=self.length - 2) + 2
        places = positions_in(framed)
        in_text = first.repeat(framed) + places - 1
        tokens = ids[(starts.repeat(framed) + in_text).clip(0, len(ids) - 1)]
        tokens[starts_of(framed)], tokens[framed.cumsum() - 1] = self.opening, self.closing
        is_target = (in_text >= own_start.repeat(framed)) & (in_text < (own_start + own_size).repeat(framed))
        targets = _column(np.where(is_target, 0, IGNORED), framed)
        return TokenizedRows(_column(tokens, framed), np.arange(len(framed)), targets=targets), is_target


def _column(values: np.ndarray, lengths: np.ndarray) -> RaggedColumn:
    return RaggedColumn(pa.chunked_array([to_arrow(values, lengths)]))
