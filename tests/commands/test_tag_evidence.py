"""What a tagger has besides its encoder's tuning: case, the word path, the choice of encoder, and spans as input."""

import json
import random
import string
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import pipeline

import bert_hf
from bert_hf.cli import main
from bert_hf.errors import RunStopped
from bert_hf.tasks import encoders
from bert_hf.tasks.tagging import probe
from bert_hf.tasks.tagging.baseline import crf_answers
from bert_hf.tasks.tagging.sentences import Sentences
from bert_hf.tasks.tagging.word_path import likeliest_weights
from tests.support import FILLER, SPAN_EXPORTS, assert_same_weights, read_csv, tag_tiny

TEXT = "the Zorvak was £48.20 and zorvak\r\nthe Ebbe\u0301😍 film ハル the"
FOUND = [("PER", "Zorvak"), ("TOTAL", "48.20"), ("PER", "Ebbe\u0301"), ("LOC", "ハル")]


def rows(count, seed=0):
    """Only its capital tells a name from the other made-up words."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        text, spans = "", []
        for kind in rng.choices(["PER", "TOTAL", "LOC", "", ""], k=4):
            word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7)))
            place = "".join(rng.sample("ハルカイ", 2))
            word = {"PER": word.title(), "TOTAL": f"{rng.uniform(1, 99):.2f}", "LOC": place}.get(kind, word)
            text += f"{rng.choice(FILLER)} {'£ ' * (kind == 'TOTAL')}"
            spans += [(len(text), len(text + word), kind)] if kind else []
            text += f"{word} "
        made.append((text, spans))
    return made


def spans(model, text):
    return [(found["label"], text[found["start"] : found["end"]]) for found in model.predict(text)["prediction"]]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    for name, write in SPAN_EXPORTS.items():
        (folder / name).write_bytes(write(rows(200)).encode())
    return folder


@pytest.fixture(scope="module")
def tagger(tmp_path_factory, encoder, data):
    """Its encoder is lower-cased and hardly tuned, so the word path does the work."""
    tag_tiny(encoder, data / "doccano.jsonl", folder := tmp_path_factory.mktemp("tagger"))
    return folder


def test_the_word_path_sees_case_and_the_run_shows_what_it_adds(tagger):
    model = bert_hf.load(tagger)
    assert spans(model, TEXT) == FOUND
    assert model.metrics["eval_f1"] > 0.95 and model.metrics["eval_baseline_f1"] > 0.95
    assert model.metrics["eval_encoder_f1"] < 0.2
    assert "a CRF on spelling" in (tagger / "README.md").read_text()


@pytest.mark.parametrize("name", ["label_studio.json", "label_studio.csv", "prodigy.jsonl"])
def test_each_export_trains_the_same_tagger(tagger, encoder, data, tmp_path, name):
    tag_tiny(encoder, data / name, tmp_path)
    assert_same_weights(tmp_path, tagger)


def test_offsets_fit_a_cell_with_windows_line_ends(tagger, tmp_path):
    (tmp_path / "in.csv").write_bytes(f'text\r\n"{TEXT}"\r\n'.encode())
    files = ["--input_file", str(tmp_path / "in.csv"), "--output_file", str(tmp_path / "out.csv")]
    main(["predict", "--model_name_or_path", str(tagger), *files])
    found = json.loads(read_csv(tmp_path / "out.csv")[0]["prediction"])
    assert [(entity["label"], TEXT[entity["start"] : entity["end"]]) for entity in found] == FOUND


def test_pipeline_and_onnx_need_no_recipe_for_a_long_text(tagger, tmp_path, onnxruntime):
    text = " ".join(text for text, _ in rows(40, seed=1))
    expected = spans(bert_hf.load(tagger), text)
    piped = pipeline("token-classification", model=str(tagger), aggregation_strategy="simple")
    assert len(expected) > 80
    assert [(found["entity_group"], text[found["start"] : found["end"]]) for found in piped(text)] == expected
    main(["export", "--model_name_or_path", str(tagger), "--format", "onnx", "--output_dir", str(tmp_path)])
    assert spans(bert_hf.load(tmp_path), text) == expected
    inputs = bert_hf.load(tmp_path).tokenizer([text, TEXT, "a"], padding=True, truncation=True, return_tensors="pt")
    [logits] = bert_hf.load(tmp_path).model.run(None, {name: values.numpy() for name, values in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(logits), piped.model(**inputs).logits, atol=1e-3, rtol=1e-3)


def test_a_stock_export_says_that_it_has_no_word_path_and_gives_its_own_score(encoder, data, tmp_path, caplog):
    (test := tmp_path / "test.jsonl").write_text(SPAN_EXPORTS["doccano.jsonl"](rows(30, seed=2)))
    results = tag_tiny(
        encoder, data / "doccano.jsonl", tmp_path / "a", test_file=[str(test)], max_steps=40, learning_rate=5e-3
    )
    main(["export", "--model_name_or_path", str(tmp_path / "a"), "--output_dir", str(tmp_path / "b")])
    own = bert_hf.load(tmp_path / "b").evaluate(test)["test_f1"]
    assert (
        0
        < own
        == results["test_encoder_f1"]
        < results["test_f1"]
        == bert_hf.load(tmp_path / "a").evaluate(test)["test_f1"]
    )
    card = (tmp_path / "b" / "README.md").read_text()
    assert f"Its own test_f1 is {own:.1%}" in card and "## Summary" not in card


def test_going_on_keeps_the_word_path_unless_it_is_turned_off(tagger, tmp_path):
    (tmp_path / "few.conll").write_text("a O\nAda B-PER\n\nthe O\nfilm O\n")
    tag_tiny(tagger, tmp_path / "few.conll", tmp_path / "on")
    assert spans(bert_hf.load(tmp_path / "on"), TEXT) == FOUND
    tag_tiny(tagger, tmp_path / "few.conll", tmp_path / "off", word_path=False)
    assert bert_hf.load(tmp_path / "off").model.words is None


def test_plain_tags_come_back_on_the_datas_words(encoder, tmp_path):
    rng = random.Random(0)
    made = [
        (["the", f"{rng.uniform(1, 99):.2f}", "U.K.", "film", "."], ["DET", "NUM", "NAME", "NOUN", "STOP"])
        for _ in range(60)
    ]
    model = bert_hf.tag(made, model_name_or_path=encoder, output_dir=tmp_path, max_steps=4, use_cpu=True)
    assert [word for _, word in spans(model, "the 48.20 U.K. film.")] == ["the", "48.20", "U.K.", "film", "."]


def test_the_encoder_that_tells_the_tags_apart_is_chosen_and_a_resume_keeps_it(
    encoder, tagged, tmp_path, monkeypatch, at_batch
):
    blind = bert_hf.load(encoder)
    blind.model.get_input_embeddings().weight.data[:] = 1
    for part in (blind.model, blind.tokenizer):
        part.save_pretrained(tmp_path / "blind")
    for name, folder in {"MINILM": tmp_path / "blind", "ROBERTA": encoder, "MULTILINGUAL_BERT": tmp_path}.items():
        monkeypatch.setattr(encoders, name, str(folder))
    tag_tiny(encoder, tagged, tmp_path / "named", max_steps=8)
    at_batch(3)
    with pytest.raises(RunStopped):
        tag_tiny(None, tagged, tmp_path / "chosen", model_name_or_path=None, max_steps=8)
    monkeypatch.setattr(probe, "_error", lambda *_: pytest.fail("the encoders were compared again"))
    tag_tiny(None, tagged, tmp_path / "chosen", model_name_or_path=None, max_steps=8)
    assert_same_weights(tmp_path / "chosen", tmp_path / "named")


def test_the_crf_gives_the_same_answers_each_time():
    rng = random.Random(0)
    words, tags = ([rng.choices(choices, k=8) for _ in range(40)] for choices in (FILLER, "XYZ"))
    noise = SimpleNamespace(words=words, true=tags)
    assert crf_answers(noise, [noise]) == crf_answers(noise, [noise])


def test_a_word_path_that_lowers_the_held_out_f1_is_not_saved(encoder, data, tmp_path, monkeypatch):
    """The words find these entities and the encoder does not, so a score that is turned round must drop them."""
    score = Sentences.main_score
    monkeypatch.setattr(Sentences, "main_score", lambda *given: -score(*given))
    assert tag_tiny(encoder, data / "doccano.jsonl", tmp_path)["eval_f1"] < 0.2
    assert bert_hf.load(tmp_path).model.words is None


def test_the_weights_are_found_where_the_words_only_echo_the_encoder():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 5))
    true = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # drawn from the softmax of the logits
    parts = np.stack([logits, 0.5 * logits + 0.3 * rng.normal(size=logits.shape)], -1)
    assert likeliest_weights(parts, true) == pytest.approx([1, 0], abs=0.06)
