"""Choosing and hiding the tokens to predict."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.data.ragged import IGNORED, positions_in
from bert_hf.data.randomness import draw
from bert_hf.data.segments import unmarked
from bert_hf.errors import InputError

_BITS = 21  # each 64-bit draw gives three numbers of this size: whether, how, and with which token
_RANGE = 1 << _BITS


class Masker:
    """Of the chosen tokens, 80% become the mask token, 10% a random ordinary token, and 10% stay."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, probability: float, whole_words: bool) -> None:
        if tokenizer.mask_token_id is None:
            raise InputError("The tokenizer has no mask token, so it cannot serve for MLM. Choose another one.")
        self.probability = probability
        self.whole_words = whole_words
        self.mask_id = tokenizer.mask_token_id
        self.is_ordinary = np.ones(len(tokenizer), bool)
        self.is_ordinary[tokenizer.all_special_ids] = False
        self.ordinary_ids = np.flatnonzero(self.is_ordinary)

    def __call__(self, tokens: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Input ids and targets for flat `tokens` (~id continues a word), with one random key a sample."""
        continues = tokens < 0
        ids = unmarked(tokens)
        draws = draw(keys.repeat(lengths), positions_in(lengths)).view(np.int64)
        chosen = (draws & _RANGE - 1) < self.probability * _RANGE
        if self.whole_words:
            chosen = chosen[~continues][(~continues).cumsum() - 1]
        where = np.flatnonzero(chosen & self.is_ordinary[ids])

        targets = np.full(len(ids), IGNORED, ids.dtype)
        targets[where] = originals = ids[where]
        how = draws[where] >> _BITS & _RANGE - 1
        random_ids = self.ordinary_ids[(draws[where] >> 2 * _BITS & _RANGE - 1) * len(self.ordinary_ids) >> _BITS]
        ids[where] = np.where(how < 0.8 * _RANGE, self.mask_id, np.where(how < 0.9 * _RANGE, random_ids, originals))
        return ids, targets
