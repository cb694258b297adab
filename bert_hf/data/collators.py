"""The two collators. They serve a stock `Trainer` row by row, and `PackedTrainer` a whole batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from bert_hf.data.packing import Batch, Layout, Packer
from bert_hf.data.ragged import IGNORED, Samples, positions_in, to_arrow
from bert_hf.data.randomness import draw, row_keys
from bert_hf.data.rows import Rows, TokenizedRows
from bert_hf.data.tokenizer import is_in_a_word, spellings
from bert_hf.errors import InputError

_MASKS, _PAIRS = 0, 1  # what a row's random key is drawn for
_BITS = 21  # each 64-bit draw gives three numbers of this size: whether, how, and with which token
_RANGE = 1 << _BITS


def ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """[vocabulary]: true for each token that may be a target."""
    is_ordinary = np.ones(len(tokenizer), bool)
    is_ordinary[tokenizer.all_special_ids] = False
    return is_ordinary


class Masker:
    """Of the chosen tokens, 80% become the mask token, 10% a random ordinary token, and 10% stay."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, probability: float, whole_words: bool) -> None:
        if tokenizer.mask_token_id is None:
            raise InputError("The tokenizer has no mask token, so it cannot serve for MLM. Choose another one.")
        if not 0 < probability < 1:
            raise InputError("mlm_probability must be above 0 and below 1.")
        self.tokenizer, self.probability, self.whole_words = tokenizer, probability, whole_words
        self.mask_id = tokenizer.mask_token_id
        self.is_ordinary = ordinary_tokens(tokenizer)
        self.ordinary_ids = np.flatnonzero(self.is_ordinary)

    def __call__(self, samples: Samples, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat input ids and targets, with one random key a sample."""
        ids, positions = samples.input_ids.astype(np.int32), positions_in(samples.lengths)
        draws = draw(keys.repeat(samples.lengths), positions).view(np.int64)
        whether, how, which = ((draws >> part * _BITS) & (_RANGE - 1) for part in range(3))
        chosen = whether < self.probability * _RANGE
        if self.whole_words:
            continues = self._continues(ids, positions) if samples.continues is None else samples.continues
            chosen = chosen[~continues][(~continues).cumsum() - 1]  # each piece follows the first of its word
        where = np.flatnonzero(chosen & self.is_ordinary[ids])

        targets = np.full(len(ids), IGNORED, ids.dtype)
        targets[where] = ids[where]
        masked, random = where[how[where] < 0.8 * _RANGE], where[how[where] < 0.9 * _RANGE]
        ids[random] = self.ordinary_ids[(which[random] * len(self.ordinary_ids)) >> _BITS]
        ids[masked] = self.mask_id
        return ids, targets

    def _continues(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """For rows that do not say where their words start: a word goes on where a letter follows a letter."""
        starts_with_letter, ends_with_letter = self._letters
        return starts_with_letter[ids] & np.roll(ends_with_letter[ids], 1) & (positions > 0)

    @cached_property
    def _letters(self) -> np.ndarray:
        """[2, vocabulary]: whether each token starts, and ends, with a part of a word."""

        # A lone space starts the word that follows it.
        ends = [(is_in_a_word(text[:1]), text == " " or is_in_a_word(text[-1:])) for text in spellings(self.tokenizer)]
        return np.array(ends).T & self.is_ordinary


@dataclass
class PackingCollator:
    """Lays several samples into each row of a batch, so that next to no padding is computed.

    Only bert-hf's models read such batches. They give the answers that they would give to padded ones.

    Args:
        tokenizer: The tokenizer that made the rows. A row has `input_ids`, and may have `token_type_ids`,
            `attention_mask`, `label` or `labels`, and `next_sentence_label`.

    Example:
        >>> tokenized = dataset.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
        >>> Trainer(model, args, train_dataset=tokenized, data_collator=PackingCollator(tokenizer)).train()
    """

    tokenizer: PreTrainedTokenizerBase = field(repr=False)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        # Here no row has a number and no epoch is known, so draws follow torch's generator, which Trainer seeds.
        batch = self.collate(self.rows_of(rows), np.arange(len(rows)), self._fresh_seed(), epoch=0, layout="anywhere")
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def rows_of(self, dataset: Any) -> Rows:
        """A data set in the form that `collate` reads."""
        return dataset if isinstance(dataset, Rows) else TokenizedRows.of(dataset, self.tokenizer.sep_token_id)

    def collate(self, rows: Rows, indices: np.ndarray, seed: int, epoch: int, layout: Layout) -> Batch:
        """One batch. What is drawn at random depends on the seed, the epoch and each row's number alone."""
        spread = float(rows.lengths[:: 1 + len(rows) // 1000].std())  # of a thousand rows, to stay quick
        packer = Packer(self.tokenizer.pad_token_id or 0, rows.longest, layout, self.target_share, spread)
        return packer(self.draw(rows, indices, seed, epoch))

    def draw(self, rows: Rows, indices: np.ndarray, seed: int, epoch: int) -> Samples:
        return rows.take(indices)

    def for_evaluation(self) -> "PackingCollator":
        return self

    @property
    def target_share(self) -> float:
        """The share of the tokens that are expected to have a target."""
        return 0.0

    def _fresh_seed(self) -> int:
        return 0


@dataclass
class MaskingCollator(PackingCollator):
    """Masks tokens for MLM, and packs. The model then computes logits for the masked tokens only.

    Of the tokens chosen, 80% become the mask, 10% a random token, and 10% stay. Rows that `mask` has already masked
    are only packed.

    Args:
        tokenizer: The tokenizer that made the rows' `input_ids`.
        mlm_probability: The share of the tokens to predict.
        whole_word_mask: Choose all pieces of a word or none.
        next_sentence: Each row is a pair, as from `tokenizer(text, next_text)`. Half of the pairs get another row's
            second text, and `next_sentence_label` says which (0: is next; 1: random).

    Example:
        >>> collator = MaskingCollator(tokenizer, mlm_probability=0.3)
        >>> Trainer(model, args, train_dataset=tokenized, data_collator=collator).train()
    """

    mlm_probability: float = 0.15
    whole_word_mask: bool = False
    next_sentence: bool = False

    def __post_init__(self) -> None:
        self._masker = Masker(self.tokenizer, self.mlm_probability, self.whole_word_mask)

    def draw(self, rows: Rows, indices: np.ndarray, seed: int, epoch: int) -> Samples:
        if isinstance(rows, TokenizedRows) and rows.targets is not None:
            return rows.take(indices)
        numbers = rows.numbers[indices]
        if self.next_sentence:
            samples = rows.take_pairs(indices, row_keys(seed, epoch, numbers, _PAIRS))
        else:
            samples = replace(rows.take(indices), next_sentence_labels=None)
        input_ids, targets = self._masker(samples, row_keys(seed, epoch, numbers, _MASKS))
        return replace(samples, input_ids=input_ids, targets=targets, labels=None, continues=None)

    def mask(self, batch: Mapping[str, Any], indices: Sequence[int] | None = None, seed: int = 0) -> dict[str, Any]:
        """Masks rows once and for all, through `Dataset.map`. Any collator and any model can read the result.

        Args:
            batch: Columns of tokenized rows.
            indices: The rows' numbers. With them, a row's masks depend on nothing but its number and the `seed`.

        Example:
            >>> masked = tokenized.map(collator.mask, batched=True, with_indices=True)
        """
        rows = TokenizedRows.of(batch, self.tokenizer.sep_token_id)
        places = np.arange(len(rows))
        if indices is None:
            return as_columns(self.draw(rows, places, self._fresh_seed(), epoch=0), as_lists=True)
        return as_columns(self.draw(_Numbered(rows, np.array(indices)), places, seed, epoch=0), as_lists=True)

    def for_evaluation(self) -> Self:
        """Always 15% of single tokens, so that runs with other masking compare."""
        return replace(self, mlm_probability=0.15, whole_word_mask=False)

    @property
    def target_share(self) -> float:
        return self.mlm_probability

    def _fresh_seed(self) -> int:
        return int(torch.randint(2**62, ()))


class _Numbered:
    """Some rows of a data set, under the numbers that they have there."""

    def __init__(self, rows: TokenizedRows, numbers: np.ndarray) -> None:
        self.take, self.take_pairs, self.numbers = rows.take, rows.take_pairs, numbers
        self.lengths, self.longest = rows.lengths, rows.longest

    def __len__(self) -> int:
        return len(self.numbers)


def as_columns(samples: Samples, as_lists: bool = False) -> dict[str, Any]:
    """Masked samples as the columns that transformers' models take: Arrow arrays, or else Python lists."""
    lengths = samples.lengths
    by_token = {"input_ids": samples.input_ids, "attention_mask": np.ones(lengths.sum()), "labels": samples.targets}
    if samples.first_lengths is not None:
        by_token["token_type_ids"] = positions_in(lengths) >= samples.first_lengths.repeat(lengths)
    columns = {name: to_arrow(values, lengths) for name, values in by_token.items() if values is not None}
    if samples.next_sentence_labels is not None:
        columns["next_sentence_label"] = samples.next_sentence_labels
    return {name: values.tolist() for name, values in columns.items()} if as_lists else columns
