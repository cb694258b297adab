"""The baseline of next-sentence prediction: a reply is taken for the true one if it repeats words of the first text."""

import numpy as np
from scipy import sparse
from sklearn.metrics import roc_curve
from sklearn.preprocessing import normalize

from bert_hf.data.batches import Batches
from bert_hf.data.ragged import IGNORED, positions_in
from bert_hf.data.splits import subset

_MOST_PAIRS = 10_000  # of the training pairs, to choose the threshold on


def overlap_accuracy(training: Batches, held_out: Batches, frequency_losses: np.ndarray) -> float | None:
    """On the very pairs that the model is scored on, but with no token masked.

    It is None where the training pairs are all true or all random, since those give no threshold.

    Args:
        frequency_losses: [vocabulary]: minus the log of each token's frequency.
    """
    known = subset(np.arange(len(training)), _MOST_PAIRS, seed=0)
    overlaps, is_next = _overlaps(training, known, frequency_losses)
    if is_next.all() or not is_next.any():
        return None
    false_alarms, hits, thresholds = roc_curve(is_next, overlaps)
    overlaps, is_next = _overlaps(held_out, np.arange(len(held_out)), frequency_losses)
    return float(np.mean((overlaps >= thresholds[np.argmax(hits - false_alarms)]) == is_next))


def _overlaps(data: Batches, indices: np.ndarray, frequency_losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cosine of each pair's two sets of tokens, in which rare ones weigh more; and whether the pair is true."""
    pairs, tokenizer = data.collator.draw(data.rows, indices, data.seed, epoch=0), data.collator.tokenizer
    assert pairs.targets is not None and pairs.first_lengths is not None and pairs.next_sentence_labels is not None
    tokens = np.where(pairs.targets == IGNORED, pairs.input_ids, pairs.targets)
    is_second = positions_in(pairs.lengths) >= pairs.first_lengths.repeat(pairs.lengths)
    texts = 2 * np.arange(len(indices)).repeat(pairs.lengths) + is_second  # pair n has the texts 2n and 2n + 1
    is_word = ~np.isin(tokens, tokenizer.all_special_ids)
    counts = sparse.csr_array((is_word.astype(np.float32), (texts, tokens)), (2 * len(indices), len(frequency_losses)))
    vectors = normalize(((counts > 0) * frequency_losses).tocsr())
    return (vectors[0::2] * vectors[1::2]).sum(1), pairs.next_sentence_labels == 0
