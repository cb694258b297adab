"""A tagger's own tokenizer and `forward`: words, windows and whole entities."""

import itertools
import random

import numpy as np
import pytest
import torch

from bert_hf.convert.loading import load_tokenizer
from bert_hf.model import BertHFForTokenClassification
from bert_hf.model.word_tags import best_sequences
from bert_hf.tasks.pretraining.tokenizer_training import TokenizerSettings, train_tokenizer
from bert_hf.tasks.tagging.predictor import Tagger
from bert_hf.tasks.tagging.splitting import give_spelling, pattern_of, splitting_tokenizer
from bert_hf.tasks.tagging.words import find_words
from bert_hf.tasks.word_weights import WordWeights
from tests.hub.models import ours
from tests.support import FILLER

NAMES = ["O", "B-A", "I-A", "B-B", "I-B"]
PARTS = [*FILLER[:6], "Ada", "NATO", "iPhone", "48", "été", *".,-'(£@東ハー"]


@pytest.fixture(scope="module", params=["lossless", "wordpiece", "bpe"])
def tokenizer(request):
    import datasets

    texts = datasets.Dataset.from_dict({"text": [" ".join(PARTS), "".join(PARTS)] * 3})
    settings = TokenizerSettings(request.param, 330, lowercase=request.param != "bpe")
    return splitting_tokenizer(train_tokenizer(texts, "parts", np.ones(6, bool), settings, 0), [], [])


@pytest.fixture(scope="module")
def tagger(tokenizer):
    fields = {"vocab_size": len(tokenizer), "max_seq_length": 18, "id2label": dict(enumerate(NAMES))}
    torch.manual_seed(0)
    model = ours(BertHFForTokenClassification, **fields, strict_bio=True, sep_token_id=tokenizer.sep_token_id)
    give_spelling(model, tokenizer)
    terms = model.spelling(torch.tensor(tokenizer(texts(1, 300)[0]).input_ids)).terms().unique().int().numpy()
    WordWeights(terms, np.random.default_rng(0).normal(size=(len(terms), 5))).add_to(model, 0.2)
    return Tagger(model, tokenizer)


def texts(count, most):
    rng = random.Random(0)
    gaps = [" ", " ", " ", "", "\n", "😍"]
    return [
        "".join(rng.choice(PARTS) + rng.choice(gaps) for _ in range(rng.randint(most // 4, most))) for _ in range(count)
    ]


def test_spaces_round_punctuation_change_no_token(tokenizer):
    for text in texts(40, 12):
        text = text.replace("\n", " ").replace("😍", " ")
        words = [text[start:end] for start, end in find_words(text, pattern_of(tokenizer))]
        assert tokenizer(text).input_ids == tokenizer(" ".join(words)).input_ids
        assert tokenizer(text).input_ids == tokenizer(words, is_split_into_words=True).input_ids


def test_case_is_kept_and_the_saved_tokenizer_is_the_same(tokenizer, tmp_path):
    assert len({tuple(tokenizer(word).input_ids) for word in ("ada", "Ada", "ADA")}) == 3
    assert tokenizer.decode(tokenizer("Ada", add_special_tokens=False).input_ids).strip().lower() == "ada"
    tokenizer.save_pretrained(tmp_path)
    loaded = splitting_tokenizer(load_tokenizer(tmp_path), [], [])
    assert loaded(texts(5, 20)).input_ids == tokenizer(texts(5, 20)).input_ids


def test_the_best_sequence_is_the_best_of_all_that_are_allowed():
    rng = np.random.default_rng(0)
    for length in [1, 2, 3, 4, 5] * 6:
        logits = rng.normal(size=(length, 5))
        allowed = [
            tags
            for tags in itertools.product(range(5), repeat=length)
            if all(NAMES[b][0] != "I" or NAMES[a][2:] == NAMES[b][2:] for a, b in itertools.pairwise((0, *tags)))
        ]
        best = max(allowed, key=lambda tags: logits[range(length), tags].sum())
        found = best_sequences(torch.tensor(logits), torch.zeros(length, dtype=torch.bool), NAMES)
        assert tuple(found.argmax(1).tolist()) == best


@pytest.mark.parametrize("side", ["right", "left"])
def test_forward_gives_predicts_logits_at_any_length_and_padding(tagger, side):
    given = [*texts(6, 60), *texts(3, 4)]
    batch = tagger.tokenizer(
        given, padding=True, padding_side=side, return_special_tokens_mask=True, return_tensors="pt"
    )
    is_text = batch.pop("special_tokens_mask") == 0
    expected = tagger._logits(tagger.tokenize([given]).words)
    np.testing.assert_allclose(tagger.model(**batch).logits[is_text].detach(), expected, atol=1e-3)


def test_pipeline_finds_predicts_entities_and_none_has_a_break(tagger):
    from transformers import pipeline

    from bert_hf.api import TrainedModel

    piped = pipeline("token-classification", tagger.model, tokenizer=tagger.tokenizer, aggregation_strategy="simple")
    for text in texts(8, 80):
        found = TrainedModel(tagger, {}).predict(text)["prediction"]
        assert found and not any(set(entity["text"]) & set("\n😍") for entity in found)
        assert [(entity["label"], entity["start"], entity["end"]) for entity in found] == [
            (entity["entity_group"], entity["start"], entity["end"]) for entity in piped(text)
        ]
