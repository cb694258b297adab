"""What a user could have had in seconds: a CRF on the words' spelling."""

import ctypes
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycrfsuite

from bert_hf.tasks.tagging.sentences import Sentences
from bert_hf.tasks.tagging.splitting import shape

_MOST_WORDS_TIMES_TAGS = 5_000_000  # past this, the CRF learns from a sample of the sentences


def _features(words: list[str]) -> list[list[str]]:
    lower, shapes = ["", "", *map(str.lower, words), "", ""], ["", "", *map(shape, words), "", ""]
    return [
        [
            f"shapes {shapes[at - 1 : at + 2]}",
            *(f"prefix {lower[at][:length]}" for length in (2, 3, 4)),
            *(f"suffix {lower[at][-length:]}" for length in (2, 3, 4)),
            *(f"word{offset} {lower[at + offset]}" for offset in range(-2, 3)),
            *(f"shape{offset} {shapes[at + offset]}" for offset in range(-2, 3)),
        ]
        for at in range(2, len(words) + 2)
    ]


def crf_answers(training: Sentences, asked: Sequence[Sentences]) -> list[list[list[str]]]:
    """For each of `asked`, the tags of its sentences' words."""
    words, tags = training.words, training.true
    if not asked:
        return []
    # Of CRFsuite's ways to train, the averaged perceptron was about as accurate as L-BFGS, and much quicker.
    trainer = pycrfsuite.Trainer("ap", {"max_iterations": 15, "feature.possible_transitions": True}, verbose=False)
    room = _MOST_WORDS_TIMES_TAGS / (10 + len({tag for sentence in tags for tag in sentence}))
    for row in np.random.default_rng(0).permutation(len(words)):
        trainer.append(_features(words[row]), tags[row])
        if (room := room - len(words[row])) < 0:
            break
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).srand(1)  # it shuffles by C's generator
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(file := str(Path(folder, "crf")))
        with pycrfsuite.Tagger().open(file) as opened:
            return [[opened.tag(_features(sentence)) for sentence in sentences.words] for sentences in asked]
