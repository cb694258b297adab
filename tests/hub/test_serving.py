"""Stock classifiers in and out, and ONNX exports as models."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification, pipeline

import bert_hf
from bert_hf.cli import main
from bert_hf.convert.int8 import Int8Linear, with_int8_layers
from bert_hf.errors import InputError
from bert_hf.model import BertHFForSequenceClassification
from tests.hub.models import BACKBONES, stock, tokenizer
from tests.support import classify_tiny, write_rows

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
RNG = random.Random(0)
TEXTS = [" ".join(RNG.choices(["a", "good", "film", "no", "7"], k=RNG.randint(1, 30))) for _ in range(30)]
PAIRS = [{"text": first, "text_pair": second} for first, second in zip(TEXTS, TEXTS[::-1], strict=True)]


def save_stock(auto_class, model_type, folder, **changes):
    pad = int("roberta" in model_type)
    model = stock(auto_class, model_type, pad_token_id=pad, **BACKBONES.get(model_type, {}) | changes)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)]
    model.save_pretrained(folder)
    tokenizer(pad, model_max_length=40, model_input_names=names).save_pretrained(folder)
    return str(folder)


def export(source, folder, *flags):
    main(["export", "--model_name_or_path", str(source), "--output_dir", str(folder), *flags])
    return str(folder)


def assert_as_piped(rows, piped):
    assert [row["prediction"] for row in rows] == [row["label"] for row in piped]
    assert [row["score"] for row in rows] == pytest.approx([row["score"] for row in piped], abs=1e-4)


@pytest.mark.parametrize("model_type", [*FAMILIES, "deberta-v2", "electra"])
def test_a_stock_classifier_answers_as_in_its_pipeline(model_type, tmp_path):
    folder = save_stock(AutoModelForSequenceClassification, model_type, tmp_path, id2label=dict(enumerate("xyz")))
    model, piped = bert_hf.load(folder), pipeline("text-classification", model=folder)
    assert isinstance(model.model, BertHFForSequenceClassification) == (model_type in FAMILIES)
    for items in ([*TEXTS, f"a [SEP] {TEXTS[0] * 4}"], PAIRS):
        assert_as_piped(model.predict(items), piped(items, truncation=True))
    numbers = ["xyz".index(row["prediction"]) for row in model.predict(TEXTS)]
    assert model.evaluate(list(zip(TEXTS, numbers, strict=True)))["test_accuracy"] == 1


@pytest.mark.parametrize("model_type", [*FAMILIES, "electra"])
def test_a_stock_tagger_answers_as_in_its_pipeline(model_type, tmp_path):
    labels = dict(enumerate(["O", "B-A", "I-A", "B-B", "I-B"]))
    folder = save_stock(AutoModelForTokenClassification, model_type, tmp_path, id2label=labels)
    texts = [text for text in TEXTS if len(text) < 38]
    piped = pipeline("token-classification", model=folder, aggregation_strategy="first")(texts)
    found = [
        [(e["label"], e["start"], e["end"]) for e in row["prediction"]] for row in bert_hf.load(folder).predict(texts)
    ]
    assert found == [[(part["entity_group"], part["start"], part["end"]) for part in row] for row in piped]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_stock_head_exports_and_comes_back(model_type, tmp_path):
    rows = [pair | {"label": "ab"[n % 2]} for n, pair in enumerate(PAIRS)]
    encoder, file = save_stock(AutoModel, model_type, tmp_path / "encoder"), write_rows(tmp_path / "a.jsonl", rows)
    classify_tiny(encoder, file, tmp_path / "ours", pooling="stock", max_seq_length=24)
    folder, expected = export(tmp_path / "ours", tmp_path / "stock"), bert_hf.load(tmp_path / "ours").predict(PAIRS)
    piped = pipeline("text-classification", model=folder)
    assert type(piped.model).__module__.startswith("transformers.models")
    assert_as_piped(expected, piped(PAIRS, truncation=True))
    assert_as_piped(expected, pipeline("text-classification", model=str(tmp_path / "ours"))(PAIRS))
    assert_as_piped(bert_hf.load(folder).predict(PAIRS), piped(PAIRS, truncation=True))

    # What text-embeddings-inference requires
    config = json.loads((tmp_path / "stock" / "config.json").read_text())
    assert (config["num_labels"], config["id2label"], config["label2id"]) == (2, {"0": "a", "1": "b"}, {"a": 0, "b": 1})
    assert json.loads((tmp_path / "stock" / "sentence_bert_config.json").read_text()) == {"max_seq_length": 24}
    if model_type == "modernbert":
        assert config.keys() >= {"global_rope_theta", "global_attn_every_n_layers", "classifier_pooling", "norm_eps"}


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_the_scale_and_the_threshold_survive_a_stock_export(problem, encoder, tmp_path):
    label = (lambda n: 1000.0 + 7 * n) if problem == "regression" else (lambda n: ["ab"[n % 2], *["c"] * (n % 3 == 0)])
    file = write_rows(tmp_path / "a.jsonl", [{"text": text, "label": label(n)} for n, text in enumerate(TEXTS)])
    classify_tiny(encoder, file, tmp_path / "ours", pooling="stock", problem_type=problem)
    ours, theirs = (bert_hf.load(name) for name in (tmp_path / "ours", export(tmp_path / "ours", tmp_path / "stock")))
    for expected, found in zip(ours.predict(TEXTS), theirs.predict(TEXTS), strict=True):
        assert found["prediction"] == pytest.approx(expected["prediction"])
    assert theirs.model.config.threshold == ours.model.config.threshold


def test_a_stock_export_needs_no_bert_hf_and_its_head_can_be_trained_on(encoder, reviews, tmp_path):
    classify_tiny(encoder, reviews, tmp_path / "ours", pooling="stock")
    folder, expected = export(tmp_path / "ours", tmp_path / "stock"), bert_hf.load(tmp_path / "ours").predict(TEXTS)
    code = "import json, sys; sys.modules['bert_hf'] = None; from transformers import pipeline; "
    code += f"print(json.dumps(pipeline('text-classification', {folder!r})({TEXTS}, truncation=True)))"
    assert_as_piped(expected, json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)))
    options = {"learning_rate": 1e-9, "calibrate": False}
    for source, flags in ((folder, {"pooling": "stock"}), (tmp_path / "ours", {})):
        classify_tiny(source, reviews, tmp_path / "again", overwrite=True, **options | flags)
        scores = [row["score"] for row in bert_hf.load(tmp_path / "again").predict(TEXTS)]
        assert scores == pytest.approx([row["score"] for row in expected], abs=1e-4)
    with pytest.raises(InputError, match="cut at its end"):
        classify_tiny(encoder, reviews, tmp_path / "other", pooling="stock", truncation="windows")


def test_a_stock_classifier_teaches_by_class_number(encoder, tmp_path):
    teacher = save_stock(AutoModelForSequenceClassification, "electra", tmp_path / "teacher", id2label={0: "x", 1: "y"})
    numbers = [int(row["prediction"] == "y") for row in bert_hf.load(teacher).predict(TEXTS)]
    train = write_rows(tmp_path / "a.jsonl", [{"text": text, "label": n % 2} for n, text in enumerate(TEXTS)])
    test = write_rows(tmp_path / "b.jsonl", [{"text": t, "label": n} for t, n in zip(TEXTS, numbers, strict=True)])
    results = classify_tiny(encoder, train, tmp_path / "out", teacher=teacher, test_file=[str(test)])
    assert results["test_teacher_accuracy"] == 1


def test_an_onnx_export_predicts_and_evaluates(encoder, reviews, tmp_path, onnxruntime):
    classify_tiny(encoder, reviews, tmp_path / "ours", truncation="windows", max_seq_length=12, max_windows=3)
    ours = bert_hf.load(tmp_path / "ours")
    exported = bert_hf.load(export(tmp_path / "ours", tmp_path / "onnx", "--format", "onnx"))
    scores = [[row["score"] for row in model.predict(TEXTS)] for model in (ours, exported)]
    np.testing.assert_allclose(*scores, atol=1e-4)
    np.testing.assert_allclose([exported.predict(text)["score"] for text in TEXTS], scores[0], atol=1e-4)
    assert exported.evaluate(reviews) == pytest.approx(ours.evaluate(reviews), abs=1e-4)
    with pytest.raises(InputError, match="precision that it was written in"):
        bert_hf.load(tmp_path / "onnx", dtype="int8")


def test_an_onnx_export_answers_for_one_pair_as_its_source_does_and_says_if_it_was_cut(tmp_path, capsys, onnxruntime):
    source = save_stock(AutoModelForSequenceClassification, "bert", tmp_path / "stock")
    exported = bert_hf.load(export(source, tmp_path / "onnx", "--format", "onnx"))
    pairs, warned = [("a good film", "no"), ("no 7 " * 30, "a film")], []
    for pair, expected in zip(pairs, bert_hf.load(source).predict_proba(pairs), strict=True):
        capsys.readouterr()
        np.testing.assert_allclose(exported.predict_proba(pair), expected, atol=1e-5)
        warned.append("were cut" in capsys.readouterr().err)
    assert warned == [False, True]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder, reviews):
    folder = tmp_path_factory.mktemp("trained")
    classify_tiny(encoder, reviews, folder, max_steps=80, learning_rate=3e-3)
    return folder


def test_int8_answers_alike_says_so_and_leaves_the_model_exact(trained, reviews, caplog):
    exact, fast = bert_hf.load(trained), bert_hf.load(trained, dtype="int8")
    with caplog.at_level("INFO"):
        expected, found = (model.predict(Path(reviews)) for model in (exact, fast))
    assert "In int8, 0 of 120 answers changed" in caplog.text
    assert 0 < max(abs(ours["score"] - theirs["score"]) for ours, theirs in zip(expected, found, strict=True)) < 0.05
    torch.testing.assert_close(fast.model.state_dict(), exact.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_huge_token_does_not_coarsen_the_others(dtype):
    torch.manual_seed(0)
    layer, states = torch.nn.Linear(64, 48), torch.randn(9, 64) * torch.logspace(-2, 3, 9)[:, None]
    states[4] = 0
    with torch.no_grad():
        errors = (Int8Linear(layer)(states.to(dtype)) - layer(states)).norm(dim=1) / layer(states).norm(dim=1)
    assert errors.max() < 0.03


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_int8_convolution_is_the_int8_product(monkeypatch, shape, dtype):
    torch.manual_seed(0)
    layer, states, found = torch.nn.Linear(70, 45), torch.randn(*shape, 70) + 1, []
    for convolves in (False, True):
        monkeypatch.setattr("bert_hf.convert.int8._PREFERS_CONVOLUTION", convolves)
        with torch.no_grad():
            found.append(Int8Linear(layer)(states.to(dtype)))
    torch.testing.assert_close(*found)
    torch.testing.assert_close(found[0].float(), layer(states), atol=0.05, rtol=0)


def test_a_sensitive_layer_stays_in_float(trained):
    model = bert_hf.load(trained)
    layer = model.model.encoder.layers[1]
    with torch.no_grad():  # the same function, but one huge input sets the scale for all
        layer.feed_forward_norm.weight[0] *= 1000
        layer.feed_forward_in.weight[:, 0] /= 1000
    twin = with_int8_layers(model.model, model.tokenizer).encoder.layers[1]
    assert (type(twin.feed_forward_in), type(twin.attention_out)) == (torch.nn.Linear, Int8Linear)


def test_answers_follow_weights_that_change_after_loading(trained):
    model = bert_hf.load(trained)
    with torch.inference_mode():
        before = bert_hf.load(trained).predict(TEXTS)
    assert model.predict(TEXTS) == before
    for layer in model.model.encoder.layers:
        layer.qkv.weight.data *= 3
    assert before != model.predict(TEXTS)


def test_int8_is_refused_on_a_build_without_onednn(trained, monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.is_available", lambda: False)
    with pytest.raises(InputError, match="needs oneDNN"):
        bert_hf.load(trained, dtype="int8")


def test_an_int8_export_is_compared_on_the_users_texts(trained, reviews, tmp_path, capsys, onnxruntime):
    import onnx

    folder = export(trained, tmp_path / "onnx", "--format", "onnx", "--quantize", "int8", "--input_file", reviews)
    said = capsys.readouterr().out
    assert "On your texts, 0 of 120 answers changed" in said
    products = [node for node in onnx.load(f"{folder}/model.onnx").graph.node if node.op_type == "MatMulInteger"]
    assert products and f"with {len(products)} linear layers in int8" in said
    model, texts = bert_hf.load(folder), pd.read_csv(reviews).text.tolist()
    assert model.evaluate(reviews)["test_accuracy"] > 0.95
    alone = [model.predict(text)["score"] for text in texts]
    assert [row["score"] for row in model.predict(texts)] == pytest.approx(alone, abs=2e-4)
    assert "eval_accuracy" in Path(trained, "README.md").read_text()
    assert not re.search("accuracy|png", Path(folder, "README.md").read_text())


def test_threads_get_the_same_answers_from_a_fresh_int8_model(trained, monkeypatch):
    expected = bert_hf.load(trained, dtype="int8").predict(TEXTS)
    model, found = bert_hf.load(trained, dtype="int8"), []
    answer = type(model._predictor).answer

    def with_another_thread_midway(self, *given):
        if self.runner.model is self.model and not found:  # the check in fp32
            found.append(None)
            with ThreadPoolExecutor(1) as other:
                found[0] = other.submit(model.predict, TEXTS).result()
        return answer(self, *given)

    monkeypatch.setattr(type(model._predictor), "answer", with_another_thread_midway)
    assert [model.predict(TEXTS)] == found == [expected]
