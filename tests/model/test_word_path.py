"""The word path gives one answer however a text is batched, and that answer is a sum over the text's n-grams."""

import numpy as np
import pytest
import torch

from bert_hf import BertHFForSequenceClassification, PackingCollator
from bert_hf.data.ragged import Samples, flatten, padded
from bert_hf.data.rows import TokenizedRows
from bert_hf.inference.runner import Runner
from bert_hf.model.word_path import text_terms
from bert_hf.tasks.classification.words import term_values, word_logits
from bert_hf.tasks.word_weights import WordWeights
from bert_hf.training.evaluation import predict_logits
from tests.support import tiny_model

CLS, SEP = 2, 3


class Tokenizer:
    pad_token_id, sep_token_id = 0, SEP


def random_texts(seed, pairs):
    rng = np.random.default_rng(seed)

    def body():
        return [*rng.integers(5, 12, rng.integers(0, 40)).tolist(), SEP]

    return [[CLS, *body(), *(body() if pairs else [])] for _ in range(9)]


def with_words(texts, pairs, **fields):
    """A model that knows half of the texts' terms."""
    columns = ["a", "b"] if pairs else ["a"]
    model = tiny_model(BertHFForSequenceClassification, num_labels=3, text_columns=columns, **fields)
    rows = TokenizedRows.of({"input_ids": texts}, SEP).cut_for(model.config)
    terms = np.unique(term_values(rows, model.config).col)[::2].astype(np.int32)
    words = WordWeights(terms, np.random.default_rng(0).normal(size=(len(terms), 3)).astype(np.float32))
    return model, rows, words


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("pairs", [False, True])
def test_each_ngram_counts_once_and_a_pair_shows_what_it_shares(seed, pairs):
    texts = random_texts(seed, pairs)
    config = with_words(texts, pairs)[0].config
    ids = torch.from_numpy(padded(Samples(*flatten(texts)), 90))
    for text, terms, values in zip(texts, *text_terms(ids, ids >= 0, config), strict=True):
        ngrams = [[(text[end],), tuple(text[end - 1 : end + 1])][: 1 + bool(end)] for end in range(len(text))]
        border = text.index(SEP) + 1
        first, second = ({ngram for ending in part for ngram in ending} for part in (ngrams[:border], ngrams[border:]))
        kinds = np.bincount(terms[values > 0] % 4, minlength=4).tolist()
        assert kinds == [len(first - second), len(second - first), len(first & second), pairs]
        assert values[terms % 4 != 3].square().sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("pairs", "reading"), [(False, "head_tail"), (False, "windows"), (True, "head_tail"), (False, None)]
)
def test_packed_and_padded_batches_get_the_words_of_the_whole_text(pairs, reading):
    texts = random_texts(0, pairs)
    fields = {"truncation": reading, "max_seq_length": 10, "max_windows": 2} if reading else {}
    model, rows, words = with_words(texts, pairs, **fields)
    expected = predict_logits(Runner(model), rows, Tokenizer) + 0.5 * word_logits(words, rows, model.config)
    words.add_to(model, 0.5)
    np.testing.assert_allclose(predict_logits(Runner(model), rows, Tokenizer), expected, atol=1e-4)
    ids = torch.from_numpy(padded(Samples(*flatten(texts)), 90))
    to_the_left = torch.stack([row.roll(90 - len(text)) for row, text in zip(ids, texts, strict=True)])
    batches = [{"input_ids": grid.clamp(min=0), "attention_mask": (grid >= 0).long()} for grid in (ids, to_the_left)]
    batches += [] if reading else [PackingCollator(Tokenizer)([{"input_ids": text} for text in texts])]
    for batch in batches:
        np.testing.assert_allclose(model(**batch).logits.detach(), expected, atol=1e-4)


def test_two_word_paths_add_up_and_one_of_no_weight_is_not_saved():
    model, rows, first = with_words(random_texts(0, False), False)
    second = with_words(random_texts(1, False), False)[2]
    first.add_to(model, 0)
    assert (model.words, model.config.format_version) == (None, 1)
    first.add_to(model, 1)
    second.add_to(model, 2)
    expected = word_logits(first, rows, model.config) + 2 * word_logits(second, rows, model.config)
    np.testing.assert_allclose(word_logits(WordWeights.of(model), rows, model.config), expected, atol=1e-5)
    assert model.config.format_version == 2  # which an earlier release refuses, where it would drop the words
    with pytest.raises(ValueError, match="Pass input_ids beside inputs_embeds"):
        model(inputs_embeds=torch.zeros(1, 3, 32))
