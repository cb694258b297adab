"""Tagging, from a file of tagged words to every way of using the tagger."""

import json
import random

import pytest
import torch
from transformers import AutoModel, AutoModelForTokenClassification, TrainingArguments, pipeline

import bert_hf
from bert_hf.cli import main
from bert_hf.errors import InputError, RunStopped
from tests.hub.models import stock, tokenizer
from tests.support import assert_same_weights, read_csv, tag_tiny

LEARN = {"max_steps": 120, "learning_rate": 5e-3}
TEXT = "  The citta\u0300 was wonderful splendid, and a dreadful story."
FOUND = [("GOOD", "wonderful splendid"), ("BAD", "dreadful")]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, encoder, tagged):
    folder = tmp_path_factory.mktemp("tagger")
    tag_tiny(encoder, tagged, folder, test_file=[str(tagged)], **LEARN)
    return folder


def spans(model, text):
    found = model.predict(text)["prediction"]
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for entity in found)
    return [(entity["label"], entity["text"]) for entity in found]


def test_a_run_learns_and_reports(tagger, tagged, tmp_path):
    model = bert_hf.load(tagger)
    assert model.metrics["eval_f1"] == model.metrics["test_f1"] == model.metrics["test_baseline_f1"] == 1
    assert [row["label"] for row in read_csv(tagger / "per_class.csv")] == ["BAD", "GOOD"]
    assert "pipeline_tag: token-classification" in (tagger / "README.md").read_text()
    wrong = [(["a", "dreadful", "film"], ["O", "O", "S-NEW"]), (["dreadful"], ["I-BAD"])]
    assert model.evaluate(wrong, output_dir=tmp_path)["test_f1"] == 0.5
    assert read_csv(tmp_path / "mistakes.csv") == [
        {"row": "1", "missed": "film (NEW)", "wrongly given": "dreadful (BAD)", "text": "a dreadful film"}
    ]


def test_offsets_point_into_the_users_text_however_long(tagger, tmp_path):
    model = bert_hf.load(tagger)
    assert spans(model, TEXT) == FOUND and spans(model, TEXT * 60) == FOUND * 60
    assert model.predict(["", "the film", "\u200b"])[:2] == [
        dict.fromkeys(("prediction", "score"), v) for v in (None, [])
    ]
    assert model.predict(TEXT, threshold=1)["prediction"] == []
    main(["predict", "--model_name_or_path", str(tagger), "--text", TEXT, "--output_file", str(tmp_path / "a.csv")])
    assert json.loads(read_csv(tmp_path / "a.csv")[0]["prediction"]) == model.predict(TEXT)["prediction"]


@pytest.mark.parametrize("form", [None, "transformers", "onnx"])
def test_pipeline_and_the_exports_find_the_same(tagger, tmp_path, form):
    folder = tmp_path / "export" if form else tagger
    if form == "onnx":
        pytest.importorskip("onnxruntime")
    if form:
        main(["export", "--model_name_or_path", str(tagger), "--format", form, "--output_dir", str(folder)])
    assert spans(bert_hf.load(folder), TEXT * 9) == FOUND * 9
    config = bert_hf.load(folder)._predictor.model.config
    assert config.max_seq_length == 32 and config.strict_bio
    if form != "onnx":
        piped = pipeline("token-classification", model=str(folder))
        assert type(piped.model).__name__ == f"{'ModernBert' if form else 'BertHF'}ForTokenClassification"
        found = piped(TEXT, aggregation_strategy="simple")
        assert [(part["entity_group"], TEXT[part["start"] : part["end"]].strip()) for part in found] == FOUND


def test_a_stopped_run_resumes(encoder, tagged, tmp_path, at_batch):
    tag_tiny(encoder, tagged, tmp_path / "whole", max_steps=8)
    at_batch(3)
    with pytest.raises(RunStopped):
        tag_tiny(encoder, tagged, tmp_path / "stopped", max_steps=8)
    tag_tiny(encoder, tagged, tmp_path / "stopped", max_steps=8)
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


def test_plain_tags_from_python_on_a_stock_backbone(tmp_path):
    stock(AutoModel, "electra").save_pretrained(tmp_path / "electra")
    tokenizer().save_pretrained(tmp_path / "electra")
    rng = random.Random(0)
    words = [rng.choices(["a", "b", "1", "2"], k=rng.randint(1, 70)) for _ in range(60)]
    rows = [(row, ["NUM" if word.isdigit() else "X" for word in row]) for row in words]
    options = {"max_steps": 80, "learning_rate": 1e-2, "use_cpu": True, "bf16": False}
    model = bert_hf.tag(rows, model_name_or_path=tmp_path / "electra", output_dir=tmp_path / "out", **options)
    assert model.metrics["eval_accuracy"] > 0.95 and "eval_f1" not in model.metrics
    assert spans(model, "a 2") == [("X", "a"), ("NUM", "2")]


def test_going_on_from_a_tagger_keeps_its_head(tagger, tmp_path):
    (tmp_path / "few.conll").write_text("a O\ndreadful B-BAD\n\nthe O\nfilm O\n")
    tag_tiny(tagger, tmp_path / "few.conll", tmp_path / "out", learning_rate=1e-6)
    assert spans(bert_hf.load(tmp_path / "out"), TEXT) == FOUND
    with pytest.raises(InputError, match="--top_k|top_k"):
        bert_hf.load(tagger).predict(TEXT, top_k=2)


def test_the_packed_trainer_and_forward_give_the_padded_loss(tagger, tmp_path):
    model, tokens = AutoModelForTokenClassification.from_pretrained(tagger), bert_hf.load(tagger).tokenizer
    rows = [
        {"input_ids": ids, "labels": [-100] + [1] * (len(ids) - 1)} for ids in tokens(["a film", TEXT])["input_ids"]
    ]
    alone = [model(**{name: torch.tensor([values]) for name, values in row.items()}).loss.item() for row in rows]
    counts = [len(row["labels"]) - 1 for row in rows]
    expected = pytest.approx(
        sum(loss * count for loss, count in zip(alone, counts, strict=True)) / sum(counts), rel=1e-4
    )
    assert model(**bert_hf.PackingCollator(tokens)(rows)).loss.item() == expected
    trainer = bert_hf.PackedTrainer(model, TrainingArguments(tmp_path, use_cpu=True), processing_class=tokens)
    assert trainer.evaluate(rows)["eval_loss"] == expected
