"""A tokenized corpus as rows for pretraining: its segments, or pairs of them, framed when they are taken."""

from dataclasses import replace
from itertools import chain, repeat

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from bert_hf.data.collators import MaskingCollator, as_columns, ordinary_tokens
from bert_hf.data.ragged import Samples, positions_in
from bert_hf.data.randomness import draw_replies
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.splits import subset
from bert_hf.files.cache import cached_map, digest
from bert_hf.model.truncation import fit_pair
from bert_hf.tasks.pretraining.segments import Segments, unmarked

_SEGMENTS_A_DOCUMENT = 8


class CorpusRows:
    """The segments of the lines where `lines` is true. With `separators`, pairs of a segment and the one before it."""

    def __init__(
        self,
        segments: Segments,
        lines: np.ndarray,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        *,
        separators: int = 0,
        most: int | None = None,
        seed: int = 0,
    ) -> None:
        self.segments, self.separators, self.seed = segments, separators, seed
        self.room = max_length - 2 - separators
        self.is_ordinary = ordinary_tokens(tokenizer)
        self.opening = np.array([tokenizer.cls_token_id], np.int32)
        self.closing = np.array([tokenizer.sep_token_id], np.int32)
        self.available = lines[segments.lines]
        # A row is numbered by its segment; a pair by its second one.
        paired = self.available & segments.follows & np.roll(self.available, 1)
        self.pool = np.flatnonzero(paired if separators else self.available)
        self.numbers = subset(self.pool, most, seed)
        self.lengths = np.sum(self._fit(self.numbers, self.numbers), axis=0) + 2 + separators
        self.longest = max_length if separators else int(self.lengths.max(initial=0))

    def __len__(self) -> int:
        return len(self.numbers)

    def _fit(self, numbers: np.ndarray, replies: np.ndarray) -> tuple[np.ndarray, ...]:
        """The tokens that each row keeps of its one or two segments."""
        lengths = self.segments.tokens.lengths
        return fit_pair(lengths[numbers - 1], lengths[replies], self.room) if self.separators else (lengths[numbers],)

    def take(self, indices: np.ndarray) -> Samples:
        return self._framed(self.numbers[indices], self.numbers[indices])

    def take_pairs(self, indices: np.ndarray, keys: np.ndarray) -> Samples:
        numbers, segments = self.numbers[indices], self.segments
        replies, labels = draw_replies(segments.contents, segments.documents, numbers, self.pool, keys)
        return replace(self._framed(numbers, replies), next_sentence_labels=labels)

    def _framed(self, numbers: np.ndarray, replies: np.ndarray) -> Samples:
        tokens, first_lengths = self.segments.tokens, None
        if self.separators:
            first, second = self._fit(numbers, replies)
            middle = repeat(self.closing.repeat(self.separators))
            bodies = [tokens.rows(numbers - 1, first), middle, tokens.rows(replies, second)]
            first_lengths, lengths = first + 2, first + second + 2 + self.separators
        else:
            bodies, lengths = [tokens.rows(numbers)], tokens.lengths[numbers] + 2
        framed = zip(repeat(self.opening), *bodies, repeat(self.closing), strict=False)
        flat = np.concatenate(list(chain.from_iterable(framed)))
        return Samples(unmarked(flat), lengths, first_lengths, continues=flat < 0)

    def masked_once(self, collator: MaskingCollator) -> TokenizedRows:
        """The first epoch's masks and pairs, drawn through `Dataset.map` and then served in every epoch."""

        def draw(batch: pa.Table) -> pa.Table:
            samples = collator.draw(self, batch["index"].to_numpy(), self.seed, epoch=0)
            return pa.table(as_columns(samples)).drop_columns("attention_mask")

        settings = collator, self.seed, self.room, self.separators
        key = digest(self.segments.key, self.pool.tobytes(), self.numbers.tobytes(), settings)
        indices = datasets.Dataset(pa.table({"index": np.arange(len(self))}), fingerprint=key)
        return TokenizedRows.of(cached_map(indices, draw, key, "Masking"))

    def token_report(self) -> dict[str, int]:
        """Tokens read = kept + dropped. A token is dropped if no sample shows it beside its true neighbour."""
        lengths = self.segments.tokens.lengths
        shown = np.zeros_like(lengths)
        kept = self._fit(self.numbers, self.numbers)
        shown[self.numbers] = kept[-1]
        if self.separators:
            shown[self.numbers - 1] = np.maximum(shown[self.numbers - 1], kept[0])
        read = int(lengths[self.available].sum())
        return {"tokens_read": read, "tokens_kept": int(shown.sum()), "tokens_dropped": read - int(shown.sum())}

    def running_text(self, most_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """The token ids of a seeded choice of the documents, unmasked and end to end; and each token's document.

        A book counts as many documents, of `_SEGMENTS_A_DOCUMENT` segments each.
        """
        tokens = self.segments.tokens
        _, sizes = np.unique(self.segments.documents[self.numbers], return_counts=True)
        documents = (positions_in(sizes) % _SEGMENTS_A_DOCUMENT == 0).cumsum() - 1
        count = max(1, int(most_tokens / tokens.lengths[self.numbers].sum() * (documents[-1] + 1)))
        is_chosen = np.isin(documents, subset(np.arange(documents[-1] + 1), count, self.seed))
        chosen, documents = self.numbers[is_chosen], np.unique(documents[is_chosen], return_inverse=True)[1]
        return unmarked(tokens.take(chosen)), documents.repeat(tokens.lengths[chosen])

    def frequency_losses(self) -> np.ndarray:
        """[vocabulary]: the loss for each token of a model that knows only how often it occurs (add-one smoothed)."""
        counts = self.is_ordinary.astype(np.int64)
        for tokens in self.segments.tokens.scan(self.available):
            counts += np.bincount(unmarked(tokens), minlength=len(counts))
        return -np.log(counts.clip(min=1) / counts[self.is_ordinary].sum())
