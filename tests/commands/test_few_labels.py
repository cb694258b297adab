"""The head that starts trained, the probe's scores, calibration, and the baseline that every run is held against."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from transformers import AutoConfig, TrainerCallback, pipeline

import bert_hf
from bert_hf.commands import classify as job
from bert_hf.errors import InputError, RunStopped
from bert_hf.tasks.classification.baseline import WordCountModel
from bert_hf.tasks.classification.calibration import Calibration
from bert_hf.tasks.classification.heads import Scaling, fit_head_and_likeness
from bert_hf.tasks.classification.metrics import calibration_error
from bert_hf.tasks.classification.reports import coverage_table
from bert_hf.training.objectives import LabelLoss
from tests.commands.test_classify import sentence
from tests.support import FILLER, assert_same_weights, classify_tiny, finish, read_csv, start, tiny_model, write_rows

SINGLE, MULTI = "single_label_classification", "multi_label_classification"
DEFAULTS = {"max_steps": None, "per_device_train_batch_size": None}


def test_the_fitted_head_is_a_logistic_regression():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 4
    features = (rng.normal(size=(300, 96)) + rng.normal(size=(4, 96))[labels] / 4 + 5).astype(np.float32)
    features[:, 7] = 2  # MiniLM has such features
    model = tiny_model(bert_hf.BertHFForSequenceClassification, num_labels=4, pooling="last4_mean", problem_type=SINGLE)
    folds = np.arange(300) % 5
    head, _, parts = fit_head_and_likeness(model, features, labels, folds, LabelLoss(), [], features[:0])
    scaled = Scaling(features, 3, 4)(features)
    regression = LogisticRegression(alpha=1 / 30, tol=1e-6)
    expected = softmax(regression.fit(scaled, labels).decision_function(scaled), axis=1)
    np.testing.assert_allclose(softmax(head(features), axis=1), expected, atol=0.01)
    unseen = cross_val_predict(regression, scaled, labels, cv=PredefinedSplit(folds), method="predict_proba")
    np.testing.assert_allclose(softmax(parts[..., 0], axis=1), unseen, atol=0.05)  # a fold takes fewer iterations


def test_of_a_classs_only_row_the_direction_alone_counts():
    texts = np.random.default_rng(0).normal(size=(50, 96)).astype(np.float32)
    model = tiny_model(bert_hf.BertHFForSequenceClassification, num_labels=4, pooling="last4_mean", problem_type=SINGLE)

    def logits(length):
        rows = texts[:4].copy()
        rows[0] = texts.mean(0) + length * (rows[0] - texts.mean(0))
        found = fit_head_and_likeness(model, rows, np.arange(4), np.full(4, -1), LabelLoss(), [], rows[:0], None, texts)
        return found[0](texts)

    np.testing.assert_allclose(logits(1), logits(3), atol=0.01)


@pytest.mark.parametrize("problem", [SINGLE, MULTI, "regression"])
def test_the_head_answers_before_any_step(tmp_path, encoder, problem):
    label = {SINGLE: lambda n: n, MULTI: lambda n: [n], "regression": lambda n: 1000.0 + 50 * n}[problem]
    rows = [
        {"text": sentence(n, *[["music", "actor", "ending"][n % 3]] * 4), "label": label(n % 3)} for n in range(240)
    ]
    options = {"learning_rate": 0.0, "max_steps": 1, "problem_type": problem, "word_path": False}
    fitted, random = (
        classify_tiny(
            encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / str(fits), fit_head=fits, **options
        )
        for fits in (None, False)
    )
    if problem == "regression":
        assert fitted["eval_rmse"] < 15 < random["eval_rmse"]
    else:
        metric = "eval_accuracy" if problem == SINGLE else "eval_micro_f1"
        assert fitted[metric] > 0.9 > random[metric]


def test_with_few_labels_the_probe_is_scored_and_the_model_learns_from_every_row(tmp_path, encoder, reviews, at_batch):
    seen = at_batch(0)
    results = classify_tiny(encoder, reviews, tmp_path / "all", **DEFAULTS, num_train_epochs=2)
    assert (results["train_samples"], results["eval_samples"], results["eval_model"]) == (120, 120, "probe")
    assert sum(len(batch["labels"]) for batch in seen) == 2 * 120
    assert [path for path in (tmp_path / "all").iterdir() if path.is_dir()] == []
    own_share = classify_tiny(encoder, reviews, tmp_path / "share", validation_split_percentage=10)
    assert [own_share[f"{name}_samples"] for name in ("train", "probe", "eval")] == [108, 108, 12]
    assert own_share["eval_model"] == "saved model"


@pytest.mark.parametrize("flags", [{"per_device_eval_batch_size": 4}, {"callbacks": [TrainerCallback()]}])
def test_a_flag_that_asks_for_no_validation_holds_no_row_out(tmp_path, encoder, reviews, flags):
    model = bert_hf.classify(reviews, model_name_or_path=encoder, output_dir=tmp_path, max_steps=2, **flags)
    assert model.metrics["train_samples"] == 120


def test_a_resume_does_not_repeat_the_probe(tmp_path, encoder, reviews, at_batch, monkeypatch):
    results = classify_tiny(encoder, reviews, tmp_path / "whole", max_steps=8)
    at_batch(3)
    with pytest.raises(RunStopped):
        classify_tiny(encoder, reviews, tmp_path / "stopped", max_steps=8)
    monkeypatch.setattr(job, "fit_probe", lambda *_: pytest.fail("the probe was fitted again"))
    assert classify_tiny(encoder, reviews, tmp_path / "stopped", max_steps=8)["eval_loss"] == results["eval_loss"]
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.parametrize("copies", [1, 3])
def test_labels_that_are_noise_score_as_noise_however_well_they_are_learned(tmp_path, encoder, copies):
    rng = np.random.default_rng(0)
    rows = [{"text": " ".join(rng.choice(FILLER, 6)), "label": n % 2} for n in range(60)] * copies
    results = classify_tiny(encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    assert results["eval_accuracy"] < 0.65 and results["eval_tfidf_accuracy"] < 0.65 and results["learned_nothing"]


def test_ten_rows_are_too_few_to_tell(tmp_path, encoder, caplog):
    rows = [{"text": f"{FILLER[n]} {FILLER[n + 1]}", "label": n % 2} for n in range(10)]
    results = classify_tiny(encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    assert "learned_nothing" not in results and "10 rows are too few to tell" in caplog.text


def test_rows_that_choose_the_epoch_are_not_scored(tmp_path, encoder, reviews, monkeypatch):
    rows, validation = {}, job.scoring.validation
    monkeypatch.setattr(job.scoring, "validation", lambda *given: rows.update(given[1]) or validation(*given))
    results = classify_tiny(encoder, reviews, tmp_path, load_best_model_at_end=True, validation_split_percentage=20)
    assert (results["selection_samples"], results["eval_samples"]) == (12, 12)
    assert len({number for split in rows.values() for number in split.numbers}) == 120


@pytest.mark.parametrize("overconfidence", [0.3, 4.0])
def test_calibration_finds_the_true_probabilities(overconfidence):
    rng = np.random.default_rng(0)
    truth = 2 * rng.normal(size=(4000, 5))
    labels = (softmax(truth, axis=1).cumsum(1) < rng.random((4000, 1))).sum(1)
    fitted = Calibration.fit(overconfidence * truth, labels)
    assert (fitted.scale * overconfidence, fitted.shift) == pytest.approx((1, 0), abs=0.05)
    before, after = (
        softmax(logits, axis=1).max(1) for logits in (overconfidence * truth, fitted.logits(overconfidence * truth))
    )
    right = truth.argmax(1) == labels
    assert calibration_error(after, right)["calibration_error"] < 0.03
    assert calibration_error(before, right)["calibration_error"] > 0.15

    flags = (rng.random(truth.shape) < expit(truth - 3)).astype(np.float32)
    fitted = Calibration.fit(overconfidence * truth, flags)
    assert (fitted.scale * overconfidence, fitted.shift) == pytest.approx((1, -3), abs=0.15) and fitted.threshold < 0.45


def test_a_few_right_answers_prove_no_certainty():
    logits = np.array([[1.0, -1], [-1, 1]] * 4)
    assert softmax(Calibration.fit(logits, np.array([0, 1] * 4)).logits(logits), axis=1).max() == pytest.approx(
        0.9, abs=0.01
    )


def test_the_coverage_table():
    table = coverage_table(np.array([0.4, 0.55, 0.85, 0.85]), np.array([False, True, True, False]))
    assert list(zip(*table.values(), strict=True))[1:4] == [(0.3, 1, 0.5), (0.5, 0.75, 0.6667), (0.6, 0.5, 0.5)]
    assert table["threshold"][-1] == 0.8


@pytest.fixture(scope="module")
def noisy(tmp_path_factory, encoder):
    """One label in five is wrong, so a calibrated model is 80% sure."""
    folder, words = tmp_path_factory.mktemp("noisy"), ["splendid", "dreadful", "music"]
    rows = [{"text": f"{sentence(n)} {words[n % 3]} {n}", "label": (n + (n % 5 == 0)) % 3} for n in range(1500)]
    file = write_rows(folder / "rows.jsonl", rows)
    return folder / "out", classify_tiny(encoder, file, folder / "out", max_steps=150, learning_rate=3e-3), rows


def test_the_saved_model_is_calibrated_in_pipeline_too(noisy):
    folder, results, rows = noisy
    texts = [row["text"] for row in rows[:100]]
    scores = [row["score"] for row in bert_hf.load(folder).predict(texts)]
    assert np.mean(scores) == pytest.approx(0.8, abs=0.07) and results["eval_calibration_error"] < 0.12
    piped = pipeline("text-classification", str(folder), device="cpu")(texts)
    assert [row["score"] for row in piped] == pytest.approx(scores, abs=1e-4)
    assert float(read_csv(folder / "coverage.csv")[0]["accuracy"]) == pytest.approx(results["eval_accuracy"], abs=1e-4)


def test_top_k_and_threshold(noisy, encoder):
    model = bert_hf.load(noisy[0])
    best, ranked = model.predict("a splendid film"), model.predict("a splendid film", top_k=5)
    assert (ranked["prediction"][0], ranked["score"][0]) == (best["prediction"], best["score"])
    assert ranked["score"] == sorted(ranked["score"], reverse=True) and sum(ranked["score"]) == pytest.approx(
        1, abs=1e-5
    )
    assert model.predict("a splendid film", threshold=best["score"] - 0.01) == best
    assert model.predict("a splendid film", threshold=(best["score"] + 1) / 2) == best | {"prediction": None}
    assert model.predict("a splendid film", top_k=3, threshold=best["score"] - 0.01)["prediction"] == [
        best["prediction"]
    ]
    with pytest.raises(InputError, match="threshold is a probability"):
        model.predict("a film", threshold=80)
    with pytest.raises(InputError, match="this is a pretrained model"):
        bert_hf.load(encoder).predict("a [MASK]", top_k=2)


def test_the_multi_label_threshold_is_saved_and_used(tmp_path, encoder):
    # No text has a label more than one time in three, so at 0.5 none would ever be given.
    rows = [{"text": f"{['music', 'actor'][n % 2]} {n}", "labels": [n % 2] if n % 3 == 0 else []} for n in range(900)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    results = classify_tiny(encoder, file, tmp_path / "out", max_steps=40, learning_rate=1e-3, test_file=[str(file)])
    model = bert_hf.load(tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").threshold < 0.4 and results["test_micro_f1"] > 0.4
    assert model.evaluate(file)["test_micro_f1"] == pytest.approx(results["test_micro_f1"], abs=0.01)
    assert not any(row["prediction"] for row in model.predict(file, threshold=0.9))


@pytest.mark.parametrize(
    "texts", [["good film", "bad film"], ["很好的电影", "很坏的电影"], ["😀", "🤬"], ["किताब", "कताबि"]]
)
def test_the_baseline_reads_any_script(texts):
    model = WordCountModel(SINGLE, 3).fit([texts * 3], np.array([0, 1] * 3))
    assert [scores.argmax(1).tolist() for scores in model.scores([texts]).values()] == [[0, 1]] * 2


def test_losing_to_the_baseline_is_said_last_and_in_the_card(tmp_path, encoder):
    # The word that decides stands in the middle, which the model does not read; the last word tells only a little.
    def text(n):
        middle, last = ["dreadful", "splendid"][n % 2], ["a", "yes"][(n + (n % 5 == 0)) % 2]
        return f"{'film ' * 9}{middle} {'story ' * 9}{n // 2} {last}"

    rows = [{"text": text(n), "label": n % 2} for n in range(600)]
    flags = ["--model_name_or_path", encoder, "--train_file", write_rows(tmp_path / "rows.jsonl", rows)]
    output = finish(
        start(
            "-m",
            "bert_hf",
            "classify",
            *flags,
            "--output_dir",
            tmp_path / "out",
            "--max_seq_length",
            8,
            "--word_path",
            "false",
        )
    )
    *_, remark = lines = output.splitlines()
    heading, ours, theirs, constant = next(
        lines[at : at + 4] for at, line in enumerate(lines) if line.startswith("On ")
    )
    assert heading.split() == ["On", "60", "held-out", "rows", "accuracy", "macro", "F1"]
    assert (
        theirs.split()[-4:] == ["100.0%", "(94.0-100.0)"] * 2
        and constant.split()[-4] == "50.0%"
        and "this model" in ours
    )
    assert remark.startswith("TF-IDF with a linear model does better here than this model (macro F1 1.000 against 0.")
    assert f"**{remark}**" in (tmp_path / "out" / "README.md").read_text()
