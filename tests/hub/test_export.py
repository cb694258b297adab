import json
import shutil
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForTokenClassification, AutoTokenizer

from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.convert import stock as stock_export
from bert_hf.convert.loading import load_model, load_trained
from bert_hf.errors import InputError, WriteError
from bert_hf.model import BertHFForPreTraining, BertHFForSequenceClassification, BertHFModel
from tests.hub.models import CLASSIC, RECIPE_LAYOUTS, TEXTS, ours, padded, save_ours, stock, tokenizer
from tests.support import finish, start


def run_export(source, destination, **options):
    export(ExportArguments(model_name_or_path=str(source), output_dir=str(destination), **options))
    return destination


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "layout, stock_class",
    [
        (RECIPE_LAYOUTS["modern"], "ModernBertForMaskedLM"),
        (RECIPE_LAYOUTS["bert"], "BertForPreTraining"),
        (RECIPE_LAYOUTS["cornell"], "BertForPreTraining"),
        (RECIPE_LAYOUTS["roberta"], "RobertaForMaskedLM"),
        ({"local_layers": [1], "local_window": 3, "rope_base": 500, "use_bias": True}, "ModernBertForMaskedLM"),
        ({"tie_word_embeddings": False, "hidden_act": "silu"}, "ModernBertForMaskedLM"),
        ({**CLASSIC, "layer_norm_eps": 1e-12}, "DistilBertForMaskedLM"),
        ({**CLASSIC, "tie_word_embeddings": False}, "BertForMaskedLM"),
        ({**CLASSIC, "type_vocab_size": 1, "hidden_act": "relu"}, "BertForMaskedLM"),
    ],
)
def test_a_layout_gives_its_stock_classs_logits(layout, stock_class):
    model = ours(BertHFForPreTraining, **layout)
    converted = stock_export.to_stock(model)
    assert type(converted).__name__ == stock_class
    batch = padded(model.config, [48, 7])
    expected, actual = model(**batch), converted(**batch)
    real = batch["attention_mask"].bool()
    assert_close(actual[0][real], expected.prediction_logits[real], atol=1e-4, rtol=0)
    if stock_class == "BertForPreTraining":
        assert_close(actual.seq_relationship_logits, expected.seq_relationship_logits)


@pytest.mark.parametrize("recipe", RECIPE_LAYOUTS)
def test_an_export_serves_token_classification_and_comes_back_unchanged(recipe, saved, tmp_path, caplog):
    folder = run_export(saved[recipe], tmp_path / "export")
    assert ("next-sentence head" in caplog.text) == (recipe == "modern")
    assert not list(folder.glob("*.py"))
    config = json.loads((folder / "config.json").read_text())
    assert "auto_map" not in config
    assert (config["cls_token_id"], config["sep_token_id"]) == (2, 3)

    exported_tokenizer = AutoTokenizer.from_pretrained(folder)
    assert exported_tokenizer.model_max_length == 48
    batch = exported_tokenizer(TEXTS[:1], TEXTS[1:], return_tensors="pt")
    assert ("token_type_ids" in batch) == (recipe in ("bert", "cornell"))
    expected = load_model(BertHFModel, saved[recipe])(**batch).last_hidden_state
    tagger = AutoModelForTokenClassification.from_pretrained(folder, num_labels=5)
    assert_close(tagger(**batch, output_hidden_states=True).hidden_states[-1], expected)
    assert_close(load_model(BertHFModel, folder)(**batch).last_hidden_state, expected)


@pytest.mark.parametrize("recipe", ["modern", "roberta"])
def test_a_bare_encoder_exports(recipe, tmp_path):
    source = save_ours(BertHFModel, tmp_path / "source", **RECIPE_LAYOUTS[recipe])
    exported = AutoModel.from_pretrained(run_export(source, tmp_path / "export"))
    model = load_trained(source)
    batch = padded(model.config, [30])
    assert_close(exported(**batch).last_hidden_state, model(**batch).last_hidden_state)


def test_what_no_stock_class_expresses_is_refused(saved, tmp_path):
    mixed = save_ours(BertHFForPreTraining, tmp_path / "mixed", position_embedding_type="learned")
    for source, reason in ((mixed, "position_embedding_type=rotary"), (saved["classifier"], "classifier's head")):
        with pytest.raises(InputError, match=f"{reason}.*--format onnx"):
            run_export(source, tmp_path / "export")
        assert not (tmp_path / "export").exists()


def test_only_an_earlier_export_is_replaced_and_only_when_asked(saved, tmp_path):
    source = shutil.copytree(saved["bert"], tmp_path / "source")
    folder = run_export(source, tmp_path / "export")
    before = contents(source), contents(folder)
    with pytest.raises(InputError, match="--overwrite"):
        run_export(saved["roberta"], folder)
    for used in (source, tmp_path):
        with pytest.raises(InputError, match="not an earlier export"):
            run_export(source, used, overwrite=True)
    with pytest.raises(InputError, match="holds a BertForPreTraining"):
        run_export(folder, folder, overwrite=True)
    with pytest.raises(WriteError, match="Cannot write"):
        run_export(source, source / "README.md", overwrite=True)
    assert (contents(source), contents(folder)) == before

    run_export(saved["roberta"], folder, overwrite=True)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "roberta"
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not an earlier export"):
        run_export(source, folder, overwrite=True)


def test_a_wrong_export_is_caught_and_the_earlier_one_stays(saved, tmp_path, monkeypatch):
    folder = run_export(saved["roberta"], tmp_path / "export")
    before = contents(folder)
    monkeypatch.setattr(stock_export, "sinusoids", lambda positions, config: torch.zeros(48, 16))
    with pytest.raises(InputError, match="outputs differ"):
        run_export(saved["cornell"], folder, overwrite=True)
    assert contents(folder) == before


def test_without_onnxruntime_an_export_says_what_to_do(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="pip install .*onnxruntime.*on Python 3.14"):
        run_export(saved["classifier"], tmp_path / "onnx", format="onnx")
    assert not (tmp_path / "onnx").exists()


@pytest.mark.parametrize("kind", ["classifier", "modern", "backbone"])
def test_onnx_answers_as_the_source_does(kind, saved, tmp_path, capsys, monkeypatch, onnxruntime):
    source = saved.get(kind, tmp_path / "source")
    if kind == "backbone":
        stock(AutoModel, "electra", num_hidden_layers=1).save_pretrained(tmp_path / "stock")
        changes = {"max_seq_length": 20, "sep_token_id": 3, "pooling": "mean"}
        load_model(BertHFForSequenceClassification, tmp_path / "stock", **changes).save_pretrained(source)
        tokenizer().save_pretrained(source)
    folder = run_export(source, tmp_path / "onnx", format="onnx")
    assert b".py" not in (folder / "model.onnx").read_bytes()

    model = load_trained(source)
    model = model.encoder if kind == "modern" else model
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    exported_tokenizer = AutoTokenizer.from_pretrained(folder)
    long = "a good film " * (5 if kind == "modern" else 600) + "or not"
    for texts in ([[""]], [[long, *TEXTS]], [[long, "a", long], ["b", long, long[::-1]]]):
        batch = exported_tokenizer(*texts, padding=True, return_tensors="pt")
        [actual] = session.run(None, {name: values.numpy() for name, values in batch.items()})
        assert_close(torch.from_numpy(actual), model(**batch)[0], atol=1e-4, rtol=0)

    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec((folder / "README.md").read_text().split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.startswith("[[")


def test_an_export_prints_no_warning(tmp_path, encoder):
    output = finish(start("-m", "bert_hf", "export", "--model_name_or_path", encoder, "--output_dir", tmp_path))
    assert [line.split()[0] for line in output.splitlines()] == ["Wrote"]
