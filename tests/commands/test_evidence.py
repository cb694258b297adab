"""What decides a classifier besides tuning: the choice of encoder, the word path, and the class names."""

import json
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertTokenizer, pipeline

import bert_hf
from bert_hf.cli import main
from bert_hf.data.rows import TokenizedRows
from bert_hf.errors import InputError, RunStopped
from bert_hf.model.word_path import token_terms
from bert_hf.tasks import encoders
from bert_hf.tasks.classification import defaults, doubts, probe
from bert_hf.tasks.classification.class_names import class_texts
from bert_hf.tasks.classification.labels import SINGLE_LABEL, Labels
from bert_hf.tasks.classification.mixing import mix
from bert_hf.tasks.classification.words import WordCounts, fit_words, word_logits
from bert_hf.training.objectives import LabelLoss
from tests.support import BAD, FILLER, GOOD, assert_same_weights, history, read_csv, tiny_model, weights

CPU = {"use_cpu": True, "bf16": False}
TOPICS = ["music", "actor", "ending"]


def filler(seed, count=6):
    return " ".join(random.Random(seed).choices(["the", "a", "film", "story", "was", "and", "quite", "yes"], k=count))


def about_topics(count, names=TOPICS):
    texts = [f"{filler(n)} {TOPICS[n % 3]} {TOPICS[n % 3]}" for n in range(count)]
    return pd.DataFrame({"text": texts, "label": [names[n % 3] for n in range(count)]})


def accuracy(model, frame):
    return np.mean([row["prediction"] for row in model.predict(list(frame["text"]))] == frame["label"])


@pytest.fixture(scope="module")
def blind(tmp_path_factory, encoder):
    """An encoder to which all tokens are the same."""
    folder = shutil.copytree(encoder, tmp_path_factory.mktemp("blind") / "encoder")
    model = bert_hf.BertHFForMaskedLM.from_pretrained(folder)
    with torch.no_grad():
        model.get_input_embeddings().weight.copy_(torch.arange(32.0))
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def by_words(tmp_path_factory, blind):
    """The word that decides stands in the middle of a text, which the encoder does not read."""
    texts = [f"{filler(n, 20)} {[GOOD, BAD][n % 2][n % 4 // 2]} {filler(-n, 20)}" for n in range(140)]
    frame, folder = pd.DataFrame({"text": texts, "label": ["1", "0"] * 70}), tmp_path_factory.mktemp("words")
    bert_hf.classify(frame[:100], model_name_or_path=blind, output_dir=folder, max_seq_length=8, **CPU)
    return folder, frame[100:]


def test_the_word_path_reads_what_is_cut_in_every_way_of_loading(by_words):
    folder, frame = by_words
    ours = bert_hf.load(folder, use_cpu=True).predict(list(frame["text"]))
    assert [row["prediction"] for row in ours] == list(frame["label"])
    scores = pytest.approx([row["score"] for row in ours], abs=1e-4)
    for batch_size in (1, 7):
        piped = pipeline("text-classification", str(folder), device="cpu")(list(frame["text"]), batch_size=batch_size)
        assert [row["score"] for row in piped] == scores
    assert accuracy(bert_hf.load(folder, dtype="int8"), frame) == 1


@pytest.mark.parametrize("flags", [[], ["--quantize", "int8"]])
def test_the_word_path_goes_into_onnx(by_words, tmp_path, onnxruntime, flags):
    folder, frame = by_words
    main(["export", "--model_name_or_path", str(folder), "--format", "onnx", "--output_dir", str(tmp_path), *flags])
    exported, source = (bert_hf.load(name, use_cpu=True).predict_proba(frame) for name in (tmp_path, folder))
    np.testing.assert_allclose(exported, source, atol=0.02 if flags else 1e-4)


@pytest.fixture
def spelled_out():
    """A tokenizer, its config, and a function that gives texts and their labels as rows."""
    words = ["[UNK]", "[CLS]", "[SEP]", "terrible", "terribly", "wonderful", "wonderfully", "film", "plot", "zq"]
    words += ["sa", "ma", "pa", "##d", "##dly", "##t", "##tly"]
    tokenizer = BertTokenizer({word: number for number, word in enumerate(words)})
    config = bert_hf.BertHFConfig(problem_type=SINGLE_LABEL, sep_token_id=2)

    def rows(texts, labels):
        return TokenizedRows.of({"input_ids": tokenizer(texts)["input_ids"], "label": labels})

    return tokenizer, config, rows


def test_a_token_that_no_text_had_is_weighed_by_its_letters(spelled_out):
    tokenizer, config, rows = spelled_out
    texts = ["terrible film", "terrible plot", "wonderful film", "wonderful plot"]
    words = fit_words(rows(texts, [0, 0, 1, 1]), tokenizer, config, [])
    logits = word_logits(words, rows(["terribly", "wonderfully"], [0, 1]), config)
    assert logits[0, 0] > 0.2 and logits[1, 1] > 0.2


def test_two_tokens_that_never_met_are_weighed_by_the_letters_across_them(spelled_out):
    tokenizer, config, rows = spelled_out
    # Each token is as common in one class as in the other, so only "sad" and "sat" can tell.
    texts = ["sad", "mat", "madly patly", "sat", "mad", "matly padly"] * 2
    words = fit_words(rows(texts, [0, 0, 0, 1, 1, 1] * 2), tokenizer, config, [])
    logits = word_logits(words, rows(["sadly", "satly"], [0, 1]), config)
    assert logits[0, 0] > logits[1, 0] + 0.2


@pytest.mark.parametrize("seed", range(3))
def test_runs_of_letters_give_the_same_logits_once_they_are_folded_into_tokens(spelled_out, seed):
    (tokenizer, config, rows), rng = spelled_out, random.Random(seed)
    texts = [" ".join(rng.choices(["terrible", "terribly", "film", "sad", "sadly", "mat"], k=3)) for _ in range(20)]
    labelled = rows([*texts, "zq"], [*rng.choices([0, 1], k=20), 1])
    counts = WordCounts(labelled, tokenizer, config, [])
    words, everyone = counts.fit(), np.arange(len(labelled))
    np.testing.assert_allclose(word_logits(words, labelled, config), counts.of_a_fold(everyone, everyone), atol=1e-5)
    assert token_terms(tokenizer.convert_tokens_to_ids("zq")) not in words.terms  # one text alone has it


def test_loaded_for_other_labels_a_classifier_has_no_stray_words(by_words):
    model = bert_hf.BertHFForSequenceClassification.from_pretrained(
        by_words[0], num_labels=5, ignore_mismatched_sizes=True
    )
    assert model.words.weight.shape[1] == 5 and not model.words.weight.any()


def test_an_update_keeps_the_words_that_its_file_lacks(by_words, tmp_path):
    folder, frame = by_words
    few = pd.DataFrame({"text": [f"{filler(n)} {FILLER[6 + n % 2]}" for n in range(30)], "label": ["1", "0"] * 15})
    updated = bert_hf.classify(few, model_name_or_path=folder, output_dir=tmp_path, **CPU)
    assert accuracy(updated, frame) == accuracy(updated, few) == 1
    assert updated.predict_proba(frame).max(1).min() > 0.8  # they are not drowned by the new ones


@pytest.mark.parametrize("kind", ["several labels", "pairs", "regression"])
def test_the_word_path_serves_every_kind_of_classifier(tmp_path, blind, kind):
    frame, options, metric = about_topics(150), {}, "accuracy"
    if kind == "several labels":
        frame["label"] = [[label, *(["yes"] * ("yes" in text))] for text, label in frame.to_numpy()]
        metric = "micro_f1"
    elif kind == "pairs":  # the same words or others
        frame["text_pair"] = [text if n % 2 else " ".join(GOOD + BAD) for n, text in enumerate(frame["text"])]
        frame["label"], options = [n % 2 for n in range(150)], {"max_steps": 2}
    else:
        frame["label"] = [1000.0 + 50 * (n % 3) for n in range(150)]
        options, metric = {"problem_type": "regression"}, "pearson"
    with_words, without = (
        bert_hf.classify(
            frame[:120], model_name_or_path=blind, output_dir=tmp_path / str(flag), word_path=flag, **options, **CPU
        )
        for flag in (None, False)
    )
    assert without.model.words is None and not any(name.startswith("words") for name in weights(tmp_path / "False"))
    assert with_words.evaluate(frame[120:])[f"test_{metric}"] > 0.93


def test_a_stock_head_has_no_word_path(tmp_path, blind):
    options = {"model_name_or_path": blind, "output_dir": tmp_path, "pooling": "stock", **CPU}
    with pytest.raises(InputError, match="cannot hold a word path"):
        bert_hf.classify(about_topics(30), word_path=True, **options)
    assert bert_hf.classify(about_topics(30), **options).model.words is None


def test_the_probe_chooses_the_encoder_and_a_resume_keeps_it(tmp_path, encoder, blind, caplog, at_batch, monkeypatch):
    options = {"model_name_or_path": [blind, encoder], "word_path": False, "max_steps": 6, **CPU}
    frame = about_topics(90, "012")
    with caplog.at_level("INFO", "bert_hf"):
        model = bert_hf.classify(frame, output_dir=tmp_path / "whole", **options)
    assert f"Going on with {encoder}" in caplog.text and f"{blind}, frozen: cross-validated accuracy" in caplog.text
    assert accuracy(model, frame) > 0.9 and str(tmp_path.parent) not in (tmp_path / "whole/README.md").read_text()
    at_batch(3)
    with pytest.raises(RunStopped):
        bert_hf.classify(frame, output_dir=tmp_path / "stopped", **options)
    monkeypatch.setattr(probe, "_evidence", lambda *_: pytest.fail("the encoders were compared again"))
    bert_hf.classify(frame, output_dir=tmp_path / "stopped", **options)
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


def test_choosing_among_models_of_noise_scores_as_noise():
    rng, model = (
        np.random.default_rng(0),
        tiny_model(bert_hf.BertHFForSequenceClassification, problem_type=SINGLE_LABEL),
    )
    labels, right = np.arange(40) % 2, []
    for _ in range(5):
        noise = list(3 * rng.normal(size=(8, 40, 2, 3)).astype(np.float32))
        found = mix(noise, labels, np.arange(40) % 5, np.ones(3), LabelLoss(), model)
        right.append((found.logits.argmax(1) == labels).mean())
    assert np.mean(right) < 0.58


def test_the_weights_of_two_parts_that_are_much_alike_are_found():
    rng, model = np.random.default_rng(0), tiny_model(bert_hf.BertHFForSequenceClassification, num_labels=77)
    labels = rng.integers(77, size=5000)
    # These are the true log odds, so the best weights are 1 and 0. The other part only adds a little noise to them.
    true = 2.5 * (rng.normal(size=(5000, 77)) + 2.5 * np.eye(77)[labels])
    parts = np.stack([true, true + 0.35 * rng.normal(size=true.shape)], -1).astype(np.float32)
    found = mix([parts], labels, np.arange(5000) % 2, np.array([1.2, 0.12]), LabelLoss(), model)
    assert found.weights == pytest.approx([1, 0], abs=0.04)


def test_with_no_encoder_named_those_within_reach_are_compared(tmp_path, encoder, blind, monkeypatch, caplog):
    absent = str(tmp_path / "absent")
    (tmp_path / "absent").mkdir()
    for name, folder in {"E5": blind, "MINILM": encoder, "MULTILINGUAL": absent}.items():
        monkeypatch.setattr(encoders, name, folder)
    with caplog.at_level("INFO", "bert_hf"):
        model = bert_hf.classify(about_topics(60, "012"), output_dir=tmp_path / "c", word_path=False, **CPU)
    assert f"Going on with {encoder}" in caplog.text and model.metrics["eval_accuracy"] > 0.9
    assert encoders.default_encoders(["a film"], 3) == [blind, encoder]
    assert encoders.default_encoders(["a film"], 30, compares=False) == [encoder]
    for name in ("E5", "MINILM"):
        monkeypatch.setattr(encoders, name, absent)
    with pytest.raises(InputError, match="none of the usual ones is cached or within reach. Run `hf download"):
        bert_hf.classify(about_topics(60), output_dir=tmp_path / "d")


@pytest.mark.parametrize("where", ["prompts", "card"])
def test_an_encoders_prefix_and_length_come_from_its_files(tmp_path, encoder, tagged, where):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 24}')
    if where == "card":
        (folder / "README.md").write_text('# Each input text should start with "query: " or "passage: ".')
    else:
        prompts = {"prompts": {"classification": "query: ", "document": "passage: "}}
        (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    model = bert_hf.classify(about_topics(30), model_name_or_path=folder, output_dir=tmp_path / "c", **CPU)
    again = bert_hf.classify(about_topics(30), model_name_or_path=tmp_path / "c", output_dir=tmp_path / "d", **CPU)
    expected = AutoTokenizer.from_pretrained(encoder)("query: a film").input_ids
    assert AutoTokenizer.from_pretrained(tmp_path / "c")("a film").input_ids == expected
    assert again.tokenizer("a film").input_ids == expected and model.model.config.max_seq_length == 24
    [piped] = pipeline("text-classification", str(tmp_path / "c"), device="cpu")(filler(0, 50))
    assert piped["score"] == pytest.approx(model.predict(filler(0, 50))["score"], abs=1e-4)
    tagger = bert_hf.tag(tagged, model_name_or_path=tmp_path / "c", output_dir=tmp_path / "t", max_steps=1, **CPU)
    assert tagger.tokenizer("a film").input_ids == AutoTokenizer.from_pretrained(encoder)("a film").input_ids


def test_class_names_alone_give_a_classifier_that_says_it_has_no_score(tmp_path, encoder, caplog):
    names = ["music", "people=actor", "ending"]
    model = bert_hf.classify(class_names=names, model_name_or_path=encoder, output_dir=tmp_path, **CPU)
    found = model.predict(["music yes music", "people: the actor", "a ending ending"])
    assert [row["prediction"] for row in found] == ["music", "people", "ending"]
    assert not any(name.startswith("eval_") for name in model.metrics) and "has no score" in caplog.text
    assert "has no score" in (tmp_path / "README.md").read_text()


def test_a_class_with_no_rows_is_found_by_its_name(tmp_path, encoder):
    frame = about_topics(330)
    model = bert_hf.classify(
        frame[frame["label"] != "ending"], class_names=TOPICS, model_name_or_path=encoder, output_dir=tmp_path, **CPU
    )
    assert model.metrics["stayed_frozen"] and model.predict("ending ending")["prediction"] == "ending"


def test_names_that_are_codes_are_no_evidence():
    def texts(*names, **given):
        return class_texts(Labels(SINGLE_LABEL, list(names)), given)

    for codes in (["0", "1"], ["LABEL_0", "LABEL_1"], ["A", "B"], ["CPR:3", "CPR:4"], ["yes", "No"], ["-1", "1.5"]):
        assert texts(*codes) == ["", ""]
    assert texts("card_arrival", "topUp", "好", "B", B="a refund") == ["card arrival", "top Up", "好", "a refund"]


@pytest.mark.parametrize(
    ("has_rows", "options", "message"),
    [
        (False, {"class_names": ["0", "1"]}, "its name says nothing"),
        (False, {"class_names": ["music", "music=songs"]}, "each class once"),
        (True, {"class_names": ["songs", "people"]}, "has none of the data's labels"),
        (True, {"class_names": TOPICS, "fit_head": False}, "is for a new, fitted head"),
    ],
)
def test_class_names_that_cannot_serve_are_refused(tmp_path, encoder, has_rows, options, message):
    with pytest.raises(InputError, match=message):
        bert_hf.classify(
            about_topics(30) if has_rows else None, model_name_or_path=encoder, output_dir=tmp_path, **options
        )


def test_tuning_is_kept_only_where_it_helps(tmp_path, encoder, monkeypatch):
    def trained(name, rows, **options):
        options |= {"model_name_or_path": encoder, "output_dir": tmp_path / name, "word_path": False, **CPU}
        metrics = bert_hf.classify(about_topics(rows), **options).metrics
        key = next(name for name in weights(encoder) if name.startswith("encoder.layers.0"))
        assert torch.equal(weights(tmp_path / name)[key], weights(encoder)[key]) == ("stayed_frozen" in metrics)
        return metrics

    assert "train_steps" not in trained("few", 60) and "stayed_frozen" not in trained("asked", 60, num_train_epochs=1)
    assert "stayed_frozen" not in trained("usual", 300)
    monkeypatch.setattr("bert_hf.tasks.classification.defaults.fine_tuning_rate", lambda _: 30.0)
    spoiled = trained("spoiled", 300)
    assert spoiled["stayed_frozen"] and spoiled["train_steps"] and spoiled["eval_accuracy"] > 0.9


@pytest.mark.parametrize("rows", [150, 2400])  # the probe has all of them, or a sample
def test_changed_labels_come_first_among_the_doubtful(tmp_path, encoder, rows):
    frame = about_topics(rows)
    changed = np.random.default_rng(0).choice(rows, rows // 15, replace=False)
    frame.loc[changed, "label"] = [TOPICS[(n + 1) % 3] for n in changed]
    bert_hf.classify(frame, model_name_or_path=encoder, output_dir=tmp_path, max_steps=1, **CPU)
    first = read_csv(tmp_path / "doubtful_labels.csv")[: len(changed)]
    assert np.isin([int(row["row"]) - 1 for row in first], changed).sum() >= 0.95 * len(changed)
    assert all(row["likelier_label"] in row["text"] and row["label"] != row["likelier_label"] for row in first[:5])


def test_a_short_run_on_a_large_encoder_reads_few_rows_before_it_trains(tmp_path, encoder, monkeypatch):
    read, features = [], probe.predict_features
    for module in (probe, doubts):
        monkeypatch.setattr(module, "predict_features", lambda *given: read.append(len(given[1])) or features(*given))
    monkeypatch.setattr(defaults, "flops_per_token", lambda _: 1e10)
    flags = {"fit_head": False, "max_steps": 10, "per_device_train_batch_size": 30}
    bert_hf.classify(about_topics(2400), model_name_or_path=encoder, output_dir=tmp_path, **flags, **CPU)
    assert read == [100, 100]


def test_a_head_on_features_that_hardly_vary_is_tuned_from_logits_that_dropout_does_not_drown(tmp_path, encoder):
    model = AutoModelForMaskedLM.from_pretrained(encoder)
    model.config.hidden_dropout_prob = 0.1
    model.encoder.embeddings.tokens.weight.data[:, 0] += 30  # each token's state is then nearly the same
    model.save_pretrained(tmp_path / "flat")
    AutoTokenizer.from_pretrained(encoder).save_pretrained(tmp_path / "flat")
    flags = {"pooling": "mean", "max_steps": 1, "logging_steps": 1}
    bert_hf.classify(about_topics(300), model_name_or_path=tmp_path / "flat", output_dir=tmp_path / "c", **flags, **CPU)
    assert history(tmp_path / "c", "loss")[0] < 2.5
