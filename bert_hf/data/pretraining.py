"""Samples for pretraining: segments or pairs of them, framed and masked."""

from itertools import chain, repeat

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from bert_hf.data.cache import cached_map, digest
from bert_hf.data.masking import Masker
from bert_hf.data.pairs import draw_replies, fit_pair
from bert_hf.data.ragged import RaggedColumn, Samples, to_arrow
from bert_hf.data.randomness import row_keys
from bert_hf.data.segments import Segments, unmarked
from bert_hf.data.splits import subset

_MASKS, _PAIRS = 0, 1


class PretrainingSamples:
    """The samples of the corpus rows where `lines` is true. With `separators`, pairs for NSP."""

    def __init__(
        self,
        segments: Segments,
        lines: np.ndarray,
        tokenizer: PreTrainedTokenizerBase,
        masker: Masker,
        max_length: int,
        seed: int,
        separators: int = 0,
        most: int | None = None,
    ) -> None:
        self.segments, self.masker, self.seed, self.separators = segments, masker, seed, separators
        self.room = max_length - 2 - separators
        self.opening = np.array([tokenizer.cls_token_id], np.int32)
        self.closing = np.array([tokenizer.sep_token_id], np.int32)
        self.available = lines[segments.lines]
        # A sample is named by its segment; a pair by its second one, which the first stands just before.
        paired = self.available & segments.follows & np.roll(self.available, 1)
        self.pool = np.flatnonzero(paired if separators else self.available)
        self.rows = subset(self.pool, most, seed)
        self.lengths = np.sum(self._fit(self.rows, self.rows), axis=0) + 2 + separators
        self.longest = max_length if separators else int(self.lengths.max(initial=0))

    def __len__(self) -> int:
        return len(self.rows)

    def _fit(self, rows: np.ndarray, replies: np.ndarray) -> tuple[np.ndarray, ...]:
        lengths = self.segments.tokens.lengths
        return fit_pair(lengths[rows - 1], lengths[replies], self.room) if self.separators else (lengths[rows],)

    def draw(self, indices: np.ndarray, epoch: int) -> Samples:
        rows, tokens = self.rows[indices], self.segments.tokens
        first_lengths = labels = None
        if self.separators:
            replies, labels = draw_replies(self.segments, rows, self.pool, row_keys(self.seed, epoch, rows, _PAIRS))
            first, second = self._fit(rows, replies)
            middle = repeat(self.closing.repeat(self.separators))
            bodies = [tokens.rows(rows - 1, first), middle, tokens.rows(replies, second)]
            first_lengths, lengths = first + 2, first + second + 2 + self.separators
        else:
            bodies, lengths = [tokens.rows(rows)], tokens.lengths[rows] + 2
        framed = zip(repeat(self.opening), *bodies, repeat(self.closing), strict=False)
        flat = np.concatenate(list(chain.from_iterable(framed)))
        input_ids, targets = self.masker(flat, lengths, row_keys(self.seed, epoch, rows, _MASKS))
        return Samples(input_ids, lengths, first_lengths, targets, labels)

    def token_report(self) -> dict[str, int]:
        """Tokens read = kept + dropped. A token is dropped if no sample shows it beside its true neighbour."""
        lengths = self.segments.tokens.lengths
        shown = np.zeros_like(lengths)
        kept = self._fit(self.rows, self.rows)
        shown[self.rows] = kept[-1]
        if self.separators:
            shown[self.rows - 1] = np.maximum(shown[self.rows - 1], kept[0])
        read = int(lengths[self.available].sum())
        return {"tokens_read": read, "tokens_kept": int(shown.sum()), "tokens_dropped": read - int(shown.sum())}

    def running_text(self, most_tokens: int) -> np.ndarray:
        """The token ids of a seeded choice of the samples, unmasked and end to end."""
        tokens = self.segments.tokens
        ids = tokens.take(subset(self.rows, max(1, int(most_tokens / tokens.lengths[self.rows].mean())), self.seed))
        return unmarked(ids)

    def frequency_losses(self) -> np.ndarray:
        """[vocabulary]: the loss for each token of a model that knows only how often it occurs (add-one smoothed)."""
        counts = self.masker.is_ordinary.astype(np.int64)
        for tokens in self.segments.tokens.scan(self.available):
            counts += np.bincount(unmarked(tokens), minlength=len(counts))
        return -np.log(counts.clip(min=1) / counts[self.masker.is_ordinary].sum())


class StaticSamples:
    """The first epoch's masks and pairs, drawn once through `Dataset.map` and served in every epoch."""

    def __init__(self, source: PretrainingSamples) -> None:
        def draw(batch: pa.Table) -> pa.Table:
            samples = source.draw(batch["index"].to_numpy(), epoch=0)
            assert samples.targets is not None
            ragged = {"input_ids": samples.input_ids, "targets": samples.targets}
            pairs = {"first_lengths": samples.first_lengths, "labels": samples.labels} if source.separators else {}
            return pa.table({name: to_arrow(values, samples.lengths) for name, values in ragged.items()} | pairs)

        masking = source.masker.probability, source.masker.whole_words, source.seed, source.room, source.separators
        key = digest(source.segments.key, source.pool.tobytes(), source.rows.tobytes(), masking)
        indices = datasets.Dataset(pa.table({"index": np.arange(len(source))}), fingerprint=key)
        table = cached_map(indices, draw, key, "Masking")
        self.input_ids, self.targets = RaggedColumn(table["input_ids"]), RaggedColumn(table["targets"])
        self.pairs = {name: table[name].to_numpy() for name in table.column_names[2:]}
        self.lengths, self.longest = self.input_ids.lengths, source.longest

    def __len__(self) -> int:
        return len(self.lengths)

    def draw(self, indices: np.ndarray, epoch: int) -> Samples:
        pairs = {name: values[indices] for name, values in self.pairs.items()}
        return Samples(self.input_ids.take(indices), self.lengths[indices], targets=self.targets.take(indices), **pairs)
