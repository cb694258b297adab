"""Choosing and hiding the tokens to predict."""

import unicodedata
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.data.ragged import IGNORED, Samples, positions_in
from bert_hf.data.randomness import draw
from bert_hf.data.tokenizer import spellings
from bert_hf.errors import InputError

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

        def is_in_a_word(character: str) -> bool:
            # A part of a character's bytes is decoded as U+FFFD.
            return bool(character) and (
                unicodedata.category(character)[0] in "LMN" or character in "\u200c\u200d\ufffd"
            )

        # A lone space starts the word that follows it.
        ends = [(is_in_a_word(text[:1]), text == " " or is_in_a_word(text[-1:])) for text in spellings(self.tokenizer)]
        return np.array(ends).T & self.is_ordinary
