"""The figures and reports of a run say what is so."""

import json

import numpy as np
import pytest
from transformers import AutoConfig

from bert_hf.arguments import EvaluateArguments, PredictArguments
from bert_hf.commands.evaluate import evaluate
from bert_hf.commands.predict import predict
from bert_hf.errors import InputError
from bert_hf.inference import plots
from bert_hf.tasks.classification import metrics, scoring
from bert_hf.tasks.classification.decisions import decide
from tests.commands.test_classify import LEARN, on_new_reviews, sentence
from tests.support import CASES, answers, classify_tiny, finish, pretrain_tiny, read_csv, start, write_rows


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, encoder, reviews):
    folder = tmp_path_factory.mktemp("classifier")
    assert "learned_nothing" not in classify_tiny(encoder, reviews, folder, pooling="mean", **LEARN)
    return folder


def recall_of_the_rare_class(encoder, folder, **options):
    options |= {
        "test_file": [str(CASES / "rare_class_test.csv")],
        "max_steps": None,
        "per_device_train_batch_size": None,
    }
    results = classify_tiny(encoder, CASES / "rare_class.csv", folder, **options)
    assert "eval_classes_absent" not in results and results["eval_baseline_f1"] < 0.5
    recall = {row["label"]: float(row["recall"]) for row in read_csv(folder / "per_class.csv")}
    assert recall["fine"] > 0.95
    return recall["faulty"]


@pytest.mark.parametrize("pooling", [None, "last4"])
def test_a_rare_class_is_held_out_scored_and_learned(tmp_path, pooling):
    """Its five rows say "broken" or "noisy". Only an encoder that knows English can tell that "flimsy" is alike."""
    pretrain_tiny(CASES / "wrapped_book.txt", tmp_path / "encoder", vocab_size=400, max_steps=30, sample_losses=False)
    recall = recall_of_the_rare_class(tmp_path / "encoder", tmp_path / "out", pooling=pooling)
    missed = " ".join(row["text"] for row in read_csv(tmp_path / "out" / "mistakes.csv"))
    assert recall >= 19 / 40 and "broken" not in missed and "noisy" not in missed


@pytest.mark.download
def test_a_real_encoder_finds_the_rare_class_by_default(tmp_path):
    assert recall_of_the_rare_class("sentence-transformers/all-MiniLM-L6-v2", tmp_path) >= 0.9


def test_f1_covers_a_class_that_the_validation_file_lacks(tmp_path, encoder):
    common = write_rows(tmp_path / "common.jsonl", [{"text": sentence(n), "label": "fine"} for n in range(9)])
    options = {"validation_file": [str(common)], "class_weights": "none", "max_steps": 20, "learning_rate": 3e-3}
    results = classify_tiny(encoder, CASES / "rare_class.csv", tmp_path / "out", **options)
    assert [results[f"eval_{name}"] for name in ("f1", "f1_of_present", "classes_absent")] == [0.5, 1, 1]


def test_repeated_lines_stay_on_one_side(tmp_path):
    lines = (CASES / "repeated_lines.txt").read_text().splitlines()
    results = pretrain_tiny(CASES / "repeated_lines.txt", tmp_path / "split")
    [copies] = {lines.count(line) for line in lines}
    assert results["eval_samples"] == 60 and results["eval_samples"] % copies == 0
    both = pretrain_tiny(CASES / "repeated_lines.txt", tmp_path, validation_file=[str(CASES / "repeated_lines.txt")])
    assert both["validation_texts_also_in_train"] == len(lines)


def test_a_model_that_learned_nothing_is_called_that_last_and_in_its_card(tmp_path, encoder):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": sentence(n), "label": n % 2} for n in range(400)])
    flags = ["--model_name_or_path", encoder, "--train_file", file, "--output_dir", tmp_path / "out", "--max_steps", 9]
    output = finish(start("-m", "bert_hf", "classify", *flags))
    assert output.splitlines()[-1].startswith("This model has learned nothing")
    assert "**This model has learned nothing" in (tmp_path / "out" / "README.md").read_text()


def test_pretraining_that_ends_at_word_frequencies_learned_nothing(tmp_path, corpus):
    assert pretrain_tiny(corpus, tmp_path, initialization="random", learning_rate=0.0)["learned_nothing"]


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification", "regression"])
def test_guessing_is_told_from_learning(problem):
    called = {"guess": 0, "skill": 0}
    for seed in range(20):
        rng = np.random.default_rng(seed)
        truth = rng.normal(size=(200, 1 if problem == "regression" else 3))
        labels = decide(truth, problem)
        for name, share in (("guess", 0), ("skill", 1)):
            called[name] += metrics.is_no_better_than_guessing(
                decide(share * truth + rng.normal(size=truth.shape), problem), labels, problem
            )
    assert called["guess"] >= 17 and called["skill"] == 0


@pytest.mark.parametrize("withheld", [-1, -1.0])
def test_a_test_file_with_withheld_labels_is_skipped(tmp_path, encoder, reviews, caplog, classifier, withheld):
    caplog.set_level("INFO")
    test = write_rows(tmp_path / "test.jsonl", [{"text": sentence(n), "label": withheld} for n in range(9)])
    results = classify_tiny(encoder, reviews, tmp_path / "out", test_file=[str(test)])
    assert not [name for name in results if name.startswith("test")] and "withheld" in caplog.text
    with pytest.raises(InputError, match="withheld"):
        evaluate(EvaluateArguments(model_name_or_path=str(classifier), test_file=[str(test)]))


def test_mistakes_are_sorted_by_the_wrong_answers_score(tmp_path, encoder):
    rows = [{"text": sentence(n), "label": "abcde"[n % 5]} for n in range(100)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    classify_tiny(encoder, file, tmp_path / "out", test_file=[str(file)], max_steps=20, learning_rate=3e-3)
    scores = [float(row["score"]) for row in read_csv(tmp_path / "out" / "mistakes.csv")]
    assert len(set(scores)) > 20 and scores == sorted(scores, reverse=True)

    pairs = read_csv(tmp_path / "out" / "confused_pairs.csv")
    counts = [int(pair["rows"]) for pair in pairs]
    assert sum(counts) == len(scores) and counts == sorted(counts, reverse=True)


@pytest.mark.parametrize(("classes", "rows_shown"), [(77, 77), (130, 101)])
def test_the_confusion_picture_hides_no_row(tmp_path, monkeypatch, classes, rows_shown):
    figures = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rng = np.random.default_rng(0)
    true, predicted = rng.integers(0, classes, (2, 900))
    names = [f"class {n}" for n in range(classes)]
    plots.plot_confusion(*metrics.confusions(predicted, true), np.bincount(true), names, tmp_path / "a.png")
    [axes] = figures[0].axes
    assert sum(int(text.get_text()) for text in axes.texts) == 900 and len(axes.get_yticklabels()) == rows_shown


def test_labels_that_the_font_lacks_are_numbered_with_a_key(tmp_path, encoder, recwarn):
    classify_tiny(encoder, CASES / "odd_labels.csv", tmp_path)
    names = list(AutoConfig.from_pretrained(tmp_path).id2label.values())
    assert plots.tick_labels(names, np.arange(5)) == ["-5 to 0", "=1+1", "@home", "#3", "#4"]
    key = {row["id"]: row["label"] for row in read_csv(tmp_path / "per_class.csv")}
    assert (key["3"], key["4"]) == ("ดี", "良い") and not [w for w in recwarn if "Glyph" in str(w.message)]


def test_a_classifier_keeps_its_head_for_the_labels_that_it_knows(tmp_path, classifier, reviews, caplog):
    caplog.set_level("INFO")
    classify_tiny(classifier, reviews, tmp_path / "same", max_steps=1)
    assert on_new_reviews(tmp_path / "same") == 1

    rows = [{"text": sentence(n), "label": ["Good", "average"][n % 2]} for n in range(20)]
    file = write_rows(tmp_path / "more.jsonl", rows)
    classify_tiny(classifier, file, tmp_path / "more")
    config = AutoConfig.from_pretrained(tmp_path / "more")
    assert list(config.id2label.values()) == ["bad", "good", "average"] and config.pooling == "mean"
    assert on_new_reviews(tmp_path / "more") == 1
    assert "a new one is trained" not in caplog.text

    classify_tiny(classifier, CASES / "emoji.csv", tmp_path / "other")
    assert list(AutoConfig.from_pretrained(tmp_path / "other").id2label.values()) == ["angry", "happy"]
    assert "a new one is trained" in caplog.text


def test_a_model_that_one_answer_beats_is_told_so():
    results = {"eval_samples": 50, "train_samples": 450, "eval_accuracy": 0.8, "eval_baseline_accuracy": 0.9}
    [remark] = scoring.summarize(results | {"eval_f1": 0.6}).remarks
    assert "commonest label is more accurate than this model (90.0% against 80.0%)" in remark


def test_a_run_is_not_advised_what_it_has_done():
    results = {"eval_samples": 50, "train_samples": 450, "eval_f1": 0.6, "eval_tfidf_f1": 0.7}
    assert "--unlabelled_file" in scoring.summarize(results).remarks[0]
    assert "--unlabelled_file" not in scoring.summarize(results | {"unlabelled_samples": 9}).remarks[0]


def test_an_absurd_target_is_named(tmp_path, encoder, caplog):
    rows = [{"text": sentence(n), "label": 999999 if n == 6 else n % 5} for n in range(40)]
    classify_tiny(encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", problem_type="regression")
    assert "rows.jsonl, row 7: the target 999999 is far beyond" in caplog.text


def test_one_string_is_one_text(classifier):
    found = predict(PredictArguments(model_name_or_path=str(classifier), text="很好吃"))
    assert found == answers(classifier, "很好吃") and len(found) == 1


@pytest.mark.parametrize("model", ["classifier", "encoder"])
def test_memory_follows_what_the_model_reads(tmp_path, request, model):
    head, tail = "the film was " * 40, " and the music seemed quite [MASK] and splendid"
    (tmp_path / "line.txt").write_text(head + "a story scene " * 1_500_000 + head + tail)
    script = (
        "import sys; from bert_hf.cli import main; main(sys.argv[1:])\n"
        "print('peak', open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    folder = request.getfixturevalue(model)
    files = ["--input_file", tmp_path / "line.txt", "--output_file", tmp_path / "out.jsonl"]
    output = finish(start("-c", script, "predict", "--model_name_or_path", folder, *files))
    assert int(output.split("peak ")[1]) < 1_500_000  # kilobytes; tokenizing the whole line takes about 4 GB
    shorter = head + "a story scene " * 6000 + head + tail  # still more than a word path reads
    assert json.loads((tmp_path / "out.jsonl").read_text())["score"] == answers(folder, shorter)[0]["score"]
