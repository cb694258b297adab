import csv
import json
import random
from pathlib import Path

import pytest
import torch
import transformers

from bert_hf.arguments import EvaluateArguments, PredictArguments
from bert_hf.commands.evaluate import evaluate
from bert_hf.commands.predict import predict
from bert_hf.errors import InputError
from tests.support import BAD, FILLER, GOOD, answers, classify_tiny, pretrain_tiny, weights, write_rows

LEARN = {"max_steps": 150, "learning_rate": 3e-3}


def sentence(seed, *words):
    return " ".join([*random.Random(seed).choices(FILLER, k=4), *words])


def on_new_reviews(folder):
    """The saved model's accuracy. With few labels, a run's own `eval_*` is that of the probe."""
    labels = ["bad", "good"] * 10
    texts = [sentence(1000 + n, {"bad": BAD, "good": GOOD}[label][n // 2 % 2]) for n, label in enumerate(labels)]
    return sum(row["prediction"] == label for row, label in zip(answers(folder, *texts), labels, strict=True)) / 20


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder, reviews):
    folder = tmp_path_factory.mktemp("trained")
    return folder, classify_tiny(encoder, reviews, folder, test_file=[reviews], **LEARN)


def test_it_learns_and_reports(trained, reviews):
    folder, results = trained
    assert (results["test_accuracy"], results["test_f1"], results["test_baseline_accuracy"]) == (1, 1, 0.5)
    assert (results["train_samples"], results["eval_samples"], results["test_texts_also_in_train"]) == (120, 120, 120)
    assert on_new_reviews(folder) == 1
    assert (folder / "confusion_matrix.png").stat().st_size
    scored = evaluate(EvaluateArguments(model_name_or_path=str(folder), test_file=[reviews], use_cpu=True))
    assert scored["test_loss"] == pytest.approx(results["test_loss"], rel=1e-3)


def test_the_saved_labels_serve_a_test_file_and_one_of_other_labels_is_refused(trained, tmp_path):
    rows = [{"text": "a splendid film", "label": "good"}, {"text": "=dreadful dreadful", "label": "good"}]
    flags = {"model_name_or_path": str(trained[0]), "output_dir": str(tmp_path)}
    assert (
        evaluate(EvaluateArguments(**flags, test_file=[str(write_rows(tmp_path / "a.jsonl", rows))]))["test_accuracy"]
        == 0.5
    )
    [mistake] = csv.DictReader((tmp_path / "mistakes.csv").read_text().splitlines())
    assert [mistake[name] for name in ("row", "label", "prediction", "text")] == [
        "2",
        "good",
        "bad",
        "'=dreadful dreadful",
    ]
    with pytest.raises(InputError, match="row 1: the label 'fair' is new"):
        file = write_rows(tmp_path / "b.jsonl", [{"text": "a film", "label": "fair"}])
        evaluate(EvaluateArguments(**flags, test_file=[str(file)]))


def test_the_columns_of_training_are_known_again_in_any_case(tmp_path, encoder):
    rows = [{"frase": sentence(n), "voto": n % 2, "label": n % 3} for n in range(20)]
    names = {"text_column_names": ["frase"], "label_column_name": "voto"}
    classify_tiny(encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", **names)
    model, file = {"model_name_or_path": str(tmp_path / "out")}, tmp_path / "new.csv"
    file.write_text("Frase,Voto,label\na film,0,7\nthe story,1,8\n")
    assert evaluate(EvaluateArguments(**model, test_file=[str(file)]))["test_samples"] == 2
    file.write_text("Frase\na film\n")
    predict(PredictArguments(**model, input_file=str(file), output_file=str(tmp_path / "answers.jsonl")))
    assert json.loads((tmp_path / "answers.jsonl").read_text())["Frase"] == "a film"


def test_predict_keeps_rows_columns_and_order(trained, tmp_path):
    texts = [f"{'the film ' * (n * 7 % 11)}{'splendid' if n % 3 else 'dreadful'}" for n in range(11)]
    rows = [{"id": f"00{n}", "score": n, "text": text} for n, text in enumerate([*texts[:5], "", *texts[5:]])]
    files = {"input_file": str(write_rows(tmp_path / "in.jsonl", rows)), "output_file": str(tmp_path / "out.jsonl")}
    predict(PredictArguments(model_name_or_path=str(trained[0]), **files))
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    assert written.pop(5)["prediction"] is None
    singly = [answers(trained[0], text)[0] for text in texts]
    assert [row["prediction"] for row in written] == [row["prediction"] for row in singly]
    assert [row["new_score"] for row in written] == pytest.approx([row["score"] for row in singly], abs=1e-5)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("recipe", ["modern", "bert", "roberta"])
def test_a_plain_pipeline_answers_as_predict_at_any_length(tmp_path, corpus, recipe, pairs):
    layout = "hidden_size=32,num_hidden_layers=2,num_attention_heads=2,max_position_embeddings=32,initializer_range=0.2"
    pretrain_tiny(corpus, tmp_path / "encoder", recipe=recipe, config_overrides=layout, vocab_size=400, max_steps=1)
    rows = [
        {"sentence1": sentence(n), **({"sentence2": sentence(-n)} if pairs else {}), "label": n % 2} for n in range(20)
    ]
    # Calibrated on these labels, which are noise, every score would be too near 0.5 to show a difference.
    classify_tiny(tmp_path / "encoder", write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", calibrate=False)
    classifier = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    assert classifier.model.config.max_seq_length == 32

    texts = [" ".join(random.Random(n).choices(FILLER, k=n)) for n in (2, 28, 29, 30, 31, 5000)]
    texts += [" a [SEP] film </s> yes\n", "perche\u0301 citta\u0300"]
    inputs = [{"text": a, "text_pair": b} for a, b in zip(texts, texts[::-1], strict=True)] if pairs else texts
    ours = answers(tmp_path / "out", *([text for pair in inputs for text in pair.values()] if pairs else texts))
    assert len({row["score"] for row in ours}) == len(texts)
    for theirs in (classifier(inputs), classifier(inputs, batch_size=4)):
        assert [row["label"] for row in theirs] == [row["prediction"] for row in ours]
        assert [row["score"] for row in theirs] == pytest.approx([row["score"] for row in ours], abs=1e-4)
    if recipe != "modern":
        with pytest.raises(InputError, match="past this model's 32 positions"):
            classify_tiny(tmp_path / "encoder", tmp_path / "rows.jsonl", tmp_path / "long", max_seq_length=33)


@pytest.mark.parametrize(
    "labels", [["1", "2", "3", "4", "5"], ["-1", "1"], ["10", "20"], ["007", "NA", "None", "null"]]
)
def test_labels_stay_classes_as_written(tmp_path, encoder, labels):
    lines = [f"{sentence(n)},{labels[n % len(labels)]}" for n in range(20)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *lines, "the film,"]))
    results = classify_tiny(encoder, tmp_path / "rows.csv", tmp_path / "out")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.problem_type == "single_label_classification" and list(config.id2label.values()) == labels
    assert results["skipped rows with no label"] == 1 and answers(tmp_path / "out", "NA")[0]["prediction"] in labels


def test_several_labels_a_text(tmp_path, encoder):
    chosen = [[word for bit, word in enumerate(["splendid", "dreadful"]) if n >> bit & 1] for n in range(120)]
    rows = [{"text": sentence(n, *words), "labels": words} for n, words in enumerate(chosen)]
    options = LEARN | {"max_steps": 300, "class_weights": "balanced"}
    results = classify_tiny(encoder, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", **options)
    assert results["eval_micro_f1"] > 0.9 > results["eval_baseline_micro_f1"]
    found = answers(tmp_path / "out", rows[3]["text"], rows[0]["text"])
    assert [row["prediction"] for row in found] == [["dreadful", "splendid"], []]


def test_regression_answers_on_the_targets_own_scale(tmp_path, encoder):
    rows = [{"text": sentence(n, "splendid" if n % 2 else "dreadful"), "label": 5e5 + n % 2 * 1e5} for n in range(150)]
    file, test = write_rows(tmp_path / "rows.jsonl", rows[:120]), write_rows(tmp_path / "test.jsonl", rows[120:])
    results = classify_tiny(encoder, file, tmp_path / "out", problem_type="regression", test_file=[str(test)], **LEARN)
    assert results["test_pearson"] > 0.95 and results["test_rmse"] < 0.4 * results["test_baseline_rmse"]
    assert answers(tmp_path / "out", rows[1]["text"])[0]["prediction"] == pytest.approx(6e5, abs=2e4)


def test_class_weights_shift_the_answer(tmp_path, encoder):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "the film", "label": "ab"[n % 4 == 0]} for n in range(16)])
    options = {"per_device_train_batch_size": 16, "max_steps": 60, "learning_rate": 1e-2, "freeze_encoder": True}
    for weights_flag, label, chance in (("b=9", "b", 0.75), (None, "a", 0.75)):
        classify_tiny(encoder, file, tmp_path / label, class_weights=weights_flag, **options)
        [found] = answers(tmp_path / label, "the film")
        assert (found["prediction"], found["score"]) == (label, pytest.approx(chance, abs=0.03))
    frozen = {name: values for name, values in weights(tmp_path / "a").items() if name.startswith("encoder.")}
    torch.testing.assert_close(frozen, {name: weights(encoder)[name] for name in frozen}, rtol=0, atol=0)
    with pytest.raises(InputError, match="cannot read 'c=2'"):
        classify_tiny(encoder, file, tmp_path / "c", class_weights="c=2")


def test_adapting_reads_the_training_split_alone(tmp_path, encoder, reviews):
    other = write_rows(tmp_path / "other.jsonl", [{"text": "music", "label": label} for label in ("good", "bad")])
    classify_tiny(encoder, reviews, tmp_path / "a", adapt_epochs=1, validation_file=[reviews], freeze_encoder=True)
    classify_tiny(
        encoder, reviews, tmp_path / "b", adapt_epochs=1, validation_file=[str(other)], test_file=[str(other)]
    )
    name = "encoder.layers.0.qkv.weight"
    adapted = weights(tmp_path / "a" / "adapted")[name]
    assert torch.equal(adapted, weights(tmp_path / "b" / "adapted")[name])
    assert torch.equal(adapted, weights(tmp_path / "a")[name]) and not torch.equal(adapted, weights(encoder)[name])


def test_any_other_encoder_trains_under_the_same_head(tmp_path, encoder, reviews):
    shape = {"hidden_size": 32, "embedding_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ElectraConfig(vocab_size=350, intermediate_size=32, max_position_embeddings=40, **shape)
    torch.manual_seed(0)
    transformers.ElectraModel(config).save_pretrained(tmp_path / "electra")
    transformers.AutoTokenizer.from_pretrained(encoder).save_pretrained(tmp_path / "electra")
    classify_tiny(tmp_path / "electra", reviews, tmp_path / "out", bf16=True, **LEARN)
    assert on_new_reviews(tmp_path / "out") > 0.9
    long = "the film " * 99 + "splendid"
    [theirs] = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")(long)
    assert theirs["score"] == pytest.approx(answers(tmp_path / "out", long)[0]["score"], abs=1e-5)


def test_the_model_to_start_from_is_never_the_output(encoder, reviews):
    before = Path(encoder, "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="holds the model to start from"):
        classify_tiny(encoder, reviews, encoder, overwrite=True)
    assert Path(encoder, "model.safetensors").read_bytes() == before
