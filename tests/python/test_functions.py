"""`bert_hf.pretrain`, `classify` and `load`: data in, model out."""

import inspect
import logging
import re
from dataclasses import fields
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from transformers import EarlyStoppingCallback, TrainingArguments

import bert_hf
from bert_hf.keywords import with_keywords
from tests.support import TINY, answers, assert_same_weights, classify_tiny

SMALL = {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 8, "max_steps": 4}


@pytest.fixture(scope="module")
def frame(reviews):
    return pd.read_csv(reviews)


@pytest.fixture(scope="module")
def model(tmp_path_factory, encoder, frame):
    options = SMALL | {"max_steps": 150, "learning_rate": 3e-3}
    return bert_hf.classify(frame, model_name_or_path=encoder, output_dir=tmp_path_factory.mktemp("model"), **options)


def test_every_form_of_the_data_trains_the_commands_model(tmp_path, encoder, reviews, frame):
    classify_tiny(encoder, reviews, tmp_path / "command")
    forms = [
        Path(reviews),
        [reviews],
        frame,
        frame.to_dict("list"),
        frame.to_dict("records"),
        list(zip(frame.text, frame.label, strict=True)),
        datasets.Dataset.from_pandas(frame),
    ]
    for number, data in enumerate(forms):
        bert_hf.classify(data, model_name_or_path=encoder, output_dir=tmp_path / str(number), **SMALL)
        assert_same_weights(tmp_path / str(number), tmp_path / "command")


def test_the_model_predicts_any_form_of_texts_in_order(model, frame, reviews):
    texts = frame.text.tolist()
    found = model.predict(texts)
    assert [row["prediction"] for row in found] == frame.label.tolist()
    for form in (
        frame.text,
        frame.text.to_numpy(),
        frame,
        datasets.Dataset.from_pandas(frame),
        Path(reviews),
        iter(texts),
    ):
        assert model.predict(form) == found
    assert model.predict(texts[3]) == pytest.approx(found[3], abs=1e-5) and model.predict([]) == []
    assert model.predict(["", None, float("nan")]) == [{"prediction": None, "score": None}] * 3
    renamed = frame.rename(columns={"text": "a"}).assign(b="the film was dreadful")
    assert model.predict(renamed, text_column_names="a") == found
    with pytest.raises(bert_hf.InputError, match="reads single texts, and was given 2"):
        model.predict([("a", "b")])


def test_odd_values_get_the_same_answer_an_empty_one_or_a_message(model, frame):
    texts = frame.text[:3].tolist()
    assert model.predict(np.array(texts)[:, None]) == model.predict(pa.table({"text": texts})) == model.predict(texts)
    assert model.predict([pd.NA, pd.NaT]) == [model.predict(None)] * 2 == [{"prediction": None, "score": None}] * 2
    assert model.predict(["a \ud83d"]) == model.predict(["a \ufffd"])
    for odd, message in ((b"a film", "Item 1 holds bytes"), (["a", b"b"], "Item 2 holds bytes"), (["a", []], "item 2")):
        with pytest.raises(bert_hf.InputError, match=message):
            model.predict(odd)
    for odd, message in (([("a", "x"), ("b",)], "Item 2"), ({"text": ["a"], "label": []}, "differ in length")):
        with pytest.raises(bert_hf.InputError, match=message):
            model.evaluate(odd)


def test_a_polars_frame_is_a_table(model, frame):
    table = polars.DataFrame(frame.to_dict("list"))
    assert model.predict(table) == model.predict(frame) and model.evaluate(table) == model.evaluate(frame)


def test_texts_that_are_cut_are_counted(model, caplog):
    texts = ["the film " * 200, "a film", "a story " * 200]
    model.predict(texts)
    assert "2 text(s) were longer than the 32 tokens" in caplog.text
    assert model.evaluate({"text": texts, "label": ["good", "bad", "bad"]})["test_texts_cut"] == 2


def test_unlabelled_tuples_are_pairs(tmp_path, encoder, frame):
    rows, pairs = list(zip(frame.text, frame.text[::-1], frame.label, strict=True)), [("a film", "yes"), ("a", "b")]
    model = bert_hf.classify(rows, unlabelled_file=pairs, model_name_or_path=encoder, output_dir=tmp_path, **SMALL)
    assert model.metrics["unlabelled_samples"] == 2


def test_the_model_evaluates_and_loads_again(model, frame, tmp_path):
    assert model.metrics["eval_accuracy_low"] > 0.9 and not model.model.training
    flipped = frame.assign(label=["good", *frame.label[1:]])
    assert model.evaluate(flipped, output_dir=tmp_path)["test_accuracy"] == 119 / 120
    assert pd.read_csv(tmp_path / "mistakes.csv").row.tolist() == [1]
    model.model.save_pretrained(tmp_path / "again")
    model.tokenizer.save_pretrained(tmp_path / "again")
    [expected] = answers(tmp_path / "again", "a splendid film")
    assert {"text": "a splendid film"} | bert_hf.load(tmp_path / "again").predict("a splendid film") == expected


def test_a_model_of_pairs_takes_tuples_and_dicts(tmp_path, encoder, frame):
    rows = list(zip(frame.text, frame.text[::-1], frame.label, strict=True))
    model = bert_hf.classify(rows, model_name_or_path=encoder, output_dir=tmp_path, **SMALL)
    one = model.predict(("a film", "the story"))
    assert (
        [one]
        == model.predict([("a film", "the story")])
        == model.predict([{"text": "a film", "text_pair": "the story"}])
    )
    with pytest.raises(bert_hf.InputError, match="reads pairs of texts, and was given 1"):
        model.predict(["a film", "the story"])


def test_an_encoder_comes_from_texts_fills_masks_and_is_scored(tmp_path, corpus):
    texts = [line for line in Path(corpus).read_text().splitlines() if line]
    options = SMALL | {"config_overrides": TINY, "max_seq_length": 32, "validation_file": texts[:50]}
    encoder = bert_hf.pretrain(texts, output_dir=tmp_path, **options)
    assert encoder.metrics["lines"] == len(texts) and encoder.predict("the [MASK] was")["prediction"] in " ".join(texts)
    assert encoder.evaluate(texts[:50])["test_mlm_loss"] == pytest.approx(encoder.metrics["eval_mlm_loss"], rel=1e-5)


@pytest.mark.parametrize("job", ["pretrain", "classify", "tag"])
def test_each_named_keyword_is_a_flag_and_is_described(job):
    function, kind = getattr(bert_hf, job), getattr(bert_hf.arguments, f"{job.title()}Arguments")
    named = inspect.signature(function).parameters.keys() - {"data", "callbacks", "flags"}
    own = named & {field.name for field in fields(kind)}
    assert named - own <= {field.name for field in fields(TrainingArguments)} and len(own) > 5
    assert all(f"    {name}: " in function.__doc__ for name in own) and ">>> " in function.__doc__


def test_a_model_shows_its_labels_and_whose_score_it_has(model, encoder):
    assert re.fullmatch(
        r"TrainedModel\(BertHFForSequenceClassification, 2x32, 2 labels \['bad', 'good'\], "
        r"eval_f1 [\d.]+% \([\d.]+-[\d.]+\) for its frozen encoder\)",
        repr(model),
    )
    assert "eval_mlm_accuracy" in repr(bert_hf.load(encoder))


def test_callbacks_reach_the_trainer(tmp_path, encoder, frame):
    options = SMALL | {"max_steps": 100, "learning_rate": 0.0, "eval_steps": 2, "callbacks": [EarlyStoppingCallback(3)]}
    model = bert_hf.classify(frame, model_name_or_path=encoder, output_dir=tmp_path, **options)
    assert model.metrics["train_steps"] == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"learning_rat": 1}, "learning_rat is not a keyword of this function; did you mean learning_rate"),
        ({"pooling": "max"}, "pooling is one of .last4_mean., .*not 'max'"),
        ({"max_seq_length": "64"}, "max_seq_length takes a value of type int"),
        ({"max_seq_length": 2}, "^max_seq_length must be at least 8"),
        ({"label_column_name": "stars"}, "the DataFrame has no column 'stars'.*choose with label_column_name"),
        ({"output_dir": None}, "should go, with output_dir"),
        ({"auto_find_batch_size": True}, "^auto_find_batch_size is not supported"),
    ],
)
def test_errors_name_keywords(tmp_path, encoder, frame, flags, message):
    with pytest.raises(bert_hf.InputError, match=message) as caught:
        bert_hf.classify(frame, **{"model_name_or_path": encoder, "output_dir": tmp_path} | flags)
    assert "--" not in str(caught.value)


def test_flags_become_keywords_and_other_dashes_stay():
    message = "Pass --problem_type regression or --bf16 false (--max_steps 5), --overwrite; --vocab_size is 'a --b'"
    expected = """Pass problem_type="regression" or bf16=False (max_steps=5), overwrite=True; vocab_size is 'a --b'"""
    assert with_keywords(message) == expected


def test_a_notebook_gets_the_runs_choices_and_one_bar(tmp_path, encoder, frame, monkeypatch, capsys):
    for module in ("training.clock", "runs.process_state"):
        monkeypatch.setattr(f"bert_hf.{module}.is_in_notebook", lambda: True)
    monkeypatch.setattr(logging.getLogger("bert_hf"), "propagate", False)  # as if nobody had set up logging
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    bert_hf.classify(frame, model_name_or_path=encoder, output_dir=tmp_path, **SMALL, disable_tqdm=False)
    shown = capsys.readouterr().err
    bars = set(re.findall(r"([A-Za-z ]*):? *\d+%\|", shown))
    assert {name.strip() for name in bars} == {""} and "Training with" in shown and "grad_norm" not in shown
    assert not logging.getLogger("bert_hf").handlers and datasets.is_progress_bar_enabled()


@pytest.mark.parametrize("is_watched", [True, False])
def test_long_work_besides_training_has_a_bar_where_someone_watches(
    tmp_path, encoder, frame, monkeypatch, capsys, is_watched
):
    monkeypatch.setattr("bert_hf.progress._DELAY", 0)
    monkeypatch.setattr("bert_hf.progress.is_in_notebook", lambda: is_watched)
    monkeypatch.setattr(logging.getLogger("bert_hf"), "propagate", False)
    bert_hf.classify(frame[:40], model_name_or_path=encoder, output_dir=tmp_path, use_cpu=True)
    assert ("Reading the texts" in capsys.readouterr().err) == is_watched
