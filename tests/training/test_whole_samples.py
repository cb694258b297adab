"""The bag and topic losses, the topics behind them, and the NSP head that compares."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoTokenizer

from bert_hf.data.batches import Batches
from bert_hf.data.collators import MaskingCollator
from bert_hf.data.packing import Packer
from bert_hf.data.ragged import IGNORED
from bert_hf.model import BertHFForPreTraining
from bert_hf.tasks.pretraining.word_overlap import overlap_accuracy
from bert_hf.tasks.topics import fit_topics
from bert_hf.training.objectives import BagOfWordsLoss, Joint, MaskedTokenLoss, NextSentenceLoss, TopicLoss, Topics
from tests.support import history, pretrain_tiny, random_samples, tiny_model, weights

LENGTHS = [9, 30, 4, 17, 12]


def packed(samples, layout):
    return {name: torch.from_numpy(values) for name, values in Packer(0, 30, layout)(samples).items()}


def one_by_one(values):
    return torch.from_numpy(values).split(LENGTHS)


@pytest.mark.parametrize("layout", ["cpu", "gpu"])
def test_the_packed_losses_are_those_of_each_sample_alone(layout):
    model, samples = tiny_model(BertHFForPreTraining), random_samples(LENGTHS)
    topics, bag, topic = Topics(50), 0, 0
    fit_topics(topics, np.random.default_rng(0).integers(5, 50, 4000), np.arange(200).repeat(20))
    samples.input_ids[samples.lengths.cumsum() - samples.lengths] = 2  # like [CLS], it stands in no counted pair
    samples.targets[samples.lengths.cumsum() - samples.lengths] = IGNORED
    objective = TopicLoss(topics, 32)
    torch.nn.init.normal_(objective.to_topics.weight, std=0.1)
    for ids, targets in zip(one_by_one(samples.input_ids), one_by_one(samples.targets), strict=True):
        states = model.encoder(ids[None]).last_hidden_state[0]
        mean = functional.layer_norm(states.mean(0), [32])
        bag -= model.mlm.decoder(mean).log_softmax(0)[targets[targets != IGNORED]].sum()
        errors = objective.to_topics(states) - topics(torch.where(targets == IGNORED, ids, targets))
        topic += 2 * errors[targets == IGNORED].square().sum() * (targets != IGNORED).any()
    batch = packed(samples, layout)
    expected = {"bag_loss": bag, "topic_loss": topic} | MaskedTokenLoss()(model, batch)
    assert_close(Joint(MaskedTokenLoss(), BagOfWordsLoss(), objective)(model, batch), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sign", ["tokens", "their order"])
def test_documents_of_one_kind_get_like_topics(sign):
    rng, documents = np.random.default_rng(0), np.arange(400).repeat(30)
    if sign == "tokens":
        tokens = rng.integers(0, 50, len(documents)) + 50 * (documents % 2)
    else:  # counting up, or down
        tokens = (rng.integers(0, 20, 400)[documents] + np.arange(len(documents)) * (1 - 2 * (documents % 2))) % 20
    torch.manual_seed(0)
    fit_topics(topics := Topics(120), tokens, documents)
    added = topics(torch.from_numpy(tokens))
    texts = functional.normalize(added.view(400, 30, -1).sum(1))
    towards_even = texts[0:40:2].mean(0) - texts[1:40:2].mean(0)  # as a classifier with 40 labels would find it
    assert (texts[40::2] @ towards_even).min() > (texts[41::2] @ towards_even).max()
    assert not topics.vectors[100:120].any() and added.mean(0).abs().max() < 1e-4


def test_modern_trains_them_and_saves_only_the_encoder(tmp_path, corpus):
    results = pretrain_tiny(corpus, tmp_path / "on", max_steps=60)
    assert history(tmp_path / "on", "topic_loss")[-1] < 0.8 * history(tmp_path / "on", "topic_loss")[0]
    assert results["eval_loss"] == results["eval_mlm_loss"]
    pretrain_tiny(corpus, tmp_path / "off", sample_losses=False)
    assert not history(tmp_path / "off", "bag_loss")
    assert weights(tmp_path / "on").keys() == weights(tmp_path / "off").keys()


def test_the_comparing_head_answers_alike_packed_and_padded():
    model = tiny_model(BertHFForPreTraining, next_sentence_head=True, next_sentence_compares=True)
    samples = random_samples(LENGTHS)
    ends = samples.lengths.cumsum()
    samples.input_ids[[*(ends - 1), *(ends - samples.lengths // 2 - 1)]] = model.config.sep_token_id
    ids = torch.nn.utils.rnn.pad_sequence(one_by_one(samples.input_ids), batch_first=True, padding_side="left")
    expected, batch = model(ids, (ids > 0).long()).seq_relationship_logits, packed(samples, "cpu")
    assert_close(model(**batch).seq_relationship_logits, expected)
    loss = functional.cross_entropy(expected, batch["next_sentence_label"], reduction="sum")
    assert_close(NextSentenceLoss(compares=True)(model, batch)["nsp_loss"], loss)


def test_nsp_leaves_chance_within_a_hundred_steps(tmp_path):
    rng = np.random.default_rng(0)
    subjects = [["".join(rng.choice(list("abcdefgh"), 4)) for _ in range(5)] for _ in range(8)]
    documents = ("\n".join(" ".join(rng.choice(subjects[n % 8], 8)) for _ in range(4)) for n in range(600))
    (tmp_path / "text.txt").write_text("\n\n".join(documents))
    options = {"objective": "mlm+nsp", "max_steps": 100, "per_device_train_batch_size": 32, "vocab_size": 450}
    results = pretrain_tiny(tmp_path / "text.txt", tmp_path / "out", **options)
    assert results["eval_nsp_accuracy"] > 0.8
    # One random reply in eight is on the same subject, and cannot be told from the true one.
    assert results["eval_overlap_accuracy"] == pytest.approx(1 - 1 / 16, abs=0.06)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["next_sentence_compares"]


def test_shared_words_say_nothing_of_random_lines(tmp_path, corpus):
    results = pretrain_tiny(corpus, tmp_path, objective="mlm+nsp", validation_split_percentage=50, max_steps=1)
    assert results["eval_overlap_accuracy_low"] < 0.5 < results["eval_overlap_accuracy_high"]


def test_training_pairs_that_are_all_of_one_kind_give_no_overlap_score(encoder):
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    collator = MaskingCollator(tokenizer, next_sentence=True)
    pair = Batches(collator.rows_of([tokenizer("good film", "bad film")]), collator, "cpu")
    assert overlap_accuracy(pair, pair, np.ones(len(tokenizer))) is None
