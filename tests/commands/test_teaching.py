"""Self-training on unlabelled texts, and distilling a teacher."""

import random

import numpy as np
import pytest

import bert_hf
from bert_hf.errors import InputError, RunStopped
from bert_hf.tasks.classification import teaching
from bert_hf.tasks.classification.pseudo_labels import with_neighbours
from bert_hf.tasks.classification.topic_model import mixing_shares
from tests.support import BAD, FILLER, GOOD, assert_same_weights, classify_tiny, weights, write_rows

DEFAULTS = {"max_steps": None, "per_device_train_batch_size": None}


def text(rng, *words):
    return " ".join(rng.sample([*rng.choices(FILLER, k=5), *words], 5 + len(words)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The labels show one telling word a class. Only the unlabelled texts tie the second word to the first."""
    folder, rng, words = tmp_path_factory.mktemp("teaching"), random.Random(0), {"good": GOOD, "bad": BAD}
    classes = ["good", "bad"] * 50
    labelled = [{"text": text(rng, *[words[name][0]] * 2), "label": name} for name in classes]
    test = [{"text": text(rng, *[words[name][1]] * 2), "label": name} for name in classes]
    unlabelled = [text(rng, *words[name] * 2) for name in classes * 6]
    (folder / "more.txt").write_text("\n".join([*unlabelled, unlabelled[0], labelled[0]["text"], test[0]["text"]]))
    return write_rows(folder / "few.jsonl", labelled), write_rows(folder / "test.jsonl", test), folder / "more.txt"


def self_train(encoder, files, folder, **options):
    flags = {"test_file": [str(files[1])], "unlabelled_file": [str(files[2])], "learning_rate": 2e-3}
    return classify_tiny(encoder, files[0], folder, **DEFAULTS | flags | options)


def test_self_training_learns_what_only_the_unlabelled_texts_show(tmp_path, encoder, files):
    results = self_train(encoder, files, tmp_path)
    assert results["test_accuracy"] > max(0.9, results["test_teacher_accuracy"] + 0.1)
    assert [results[f"unlabelled_{name}"] for name in ("samples", "copies")] == [600, 3]
    assert results["train_samples"] == 100 and "eval_teacher_accuracy" not in results  # it learned from those rows
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("batch", [3, 20, 70])  # in the teacher's training, in the first student's, and in the last
def test_self_training_resumes(tmp_path, encoder, files, at_batch, batch):
    whole = at_batch(0)
    self_train(encoder, files, tmp_path / "whole", num_train_epochs=1)
    batches, seen = len(whole), at_batch(batch)
    with pytest.raises(RunStopped):
        self_train(encoder, files, tmp_path / "stopped", num_train_epochs=1)
    assert bool(list((tmp_path / "stopped").glob("checkpoint-*"))) == (batch == 70)
    self_train(encoder, files, tmp_path / "stopped", num_train_epochs=1)
    assert len(seen) == batches  # none was trained on twice
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


def test_a_student_learns_its_teachers_answers_and_resumes(tmp_path, encoder, files, reviews, at_batch):
    classify_tiny(encoder, reviews, tmp_path / "teacher", max_steps=80, learning_rate=3e-3)
    rng = random.Random(1)
    (tmp_path / "more.txt").write_text("\n".join(text(rng, *[rng.choice(GOOD + BAD)] * 2) for _ in range(400)))
    options = {"teacher": str(tmp_path / "teacher"), "unlabelled_file": [str(tmp_path / "more.txt")]}
    results = self_train(encoder, files, tmp_path / "whole", **options)
    assert results["test_accuracy"] > 0.9 and not (tmp_path / "whole" / "teacher").exists()
    at_batch(9)
    with pytest.raises(RunStopped):
        self_train(encoder, files, tmp_path / "stopped", **options)
    self_train(encoder, files, tmp_path / "stopped", **options)
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")

    others = write_rows(tmp_path / "others.jsonl", [{"text": text(rng), "label": n % 2} for n in range(20)])
    with pytest.raises(InputError, match=r"has the labels \['bad', 'good'\], and the data has \['0', '1'\]"):
        classify_tiny(encoder, others, tmp_path / "other", teacher=options["teacher"])
    with pytest.raises(InputError, match="holds the teacher"):
        classify_tiny(encoder, reviews, tmp_path / "teacher", teacher=options["teacher"], overwrite=True)


def test_a_student_of_one_layer_is_cut_from_its_own_teacher(tmp_path, encoder, files, reviews, at_batch):
    teacher = tmp_path / "teacher"
    classify_tiny(encoder, reviews, teacher, max_steps=80, learning_rate=3e-3)
    options = {"teacher": str(teacher), "keep_layers": 1, "test_file": [str(files[1])], "max_steps": 20}
    assert classify_tiny(teacher, reviews, tmp_path / "whole", **options)["test_accuracy"] > 0.9
    student = bert_hf.load(tmp_path / "whole").model
    assert len(student.encoder.layers) == 1 and student.classifier.in_features == student.config.hidden_size
    at_batch(9)
    with pytest.raises(RunStopped):
        classify_tiny(teacher, reviews, tmp_path / "stopped", **options)
    classify_tiny(teacher, reviews, tmp_path / "stopped", **options)
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")
    with pytest.raises(InputError, match="has only 2 layers"):
        classify_tiny(encoder, reviews, tmp_path / "none", keep_layers=3)


def test_a_shortened_encoder_takes_its_layers_from_the_adapted_one(tmp_path, encoder, reviews):
    classify_tiny(encoder, reviews, tmp_path, keep_layers=1, adapt_epochs=1, freeze_encoder=True)
    name = "encoder.layers.0.qkv.weight"
    assert weights(tmp_path)[name].equal(weights(tmp_path / "adapted")[name])
    assert not weights(tmp_path)[name].equal(weights(encoder)[name])
    assert name.replace(".0.", ".1.") not in weights(
        tmp_path / "adapted"
    )  # no time went into the layer that is dropped


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression", "pairs"])
def test_every_kind_of_classifier_self_trains_from_python(tmp_path, encoder, problem, monkeypatch):
    given, join = {}, teaching.with_soft_labels
    monkeypatch.setattr(teaching, "with_soft_labels", lambda *rows, **soft: given.update(soft) or join(*rows, **soft))
    rng, columns = random.Random(0), ["text", "text_pair"] if problem == "pairs" else ["text"]
    rows = [dict.fromkeys(columns, text(rng, *[(BAD, GOOD)[n % 2][0]] * 3)) for n in range(400)]
    label = {"multi_label_classification": lambda n: [n], "regression": lambda n: 50.0 + 10 * n}.get(problem, int)
    labelled = [row | {"label": label(n % 2)} for n, row in enumerate(rows[:220])]
    flags = {"learning_rate": 2e-3, "max_steps": 60} | ({} if problem == "pairs" else {"problem_type": problem})
    model = bert_hf.classify(
        labelled, unlabelled_file=rows[220:], model_name_or_path=encoder, output_dir=tmp_path, **flags
    )
    assert np.corrcoef(given["unlabelled"][:, -1], np.arange(180) % 2)[0, 1] > 0.9  # the pseudo-labels are right
    assert model.metrics["train_epochs"] * (model.metrics["train_samples"] + 180) == pytest.approx(60 * 16, rel=0.05)
    assert model.metrics["eval_pearson" if problem == "regression" else "eval_accuracy"] > 0.9


def test_neighbours_mend_stray_pseudo_labels_and_spare_a_small_class():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [300, 300, 15])
    features = (5 * np.eye(3, 16)[labels] + rng.normal(size=(len(labels), 16))).astype(np.float32)
    given = np.where(rng.random(len(labels)) < 0.15, (labels + 1) % 3, labels)
    smoothed = with_neighbours(0.1 + 0.7 * np.eye(3, dtype=np.float32)[given], features)
    assert smoothed.sum(1) == pytest.approx(1, abs=1e-5)
    assert (smoothed.argmax(1) == labels).mean() > 0.98 and (smoothed[-15:].argmax(1) == 2).mean() > 0.8


def test_shares_follow_the_held_out_rows_as_far_as_those_can_tell():
    def shares(rows):
        right, unsure = np.tile([0.8, 0.2], (rows, 1)), np.full((rows, 2), 0.5)
        return mixing_shares([right, unsure, unsure], np.zeros(rows, int))

    assert shares(2).sum() == pytest.approx(1) and 1 / 3 < shares(2)[0] < 0.5
    assert shares(200)[0] > 0.99
