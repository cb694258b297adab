"""Every way to open a trained model, each in a process that has not seen it."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from bert_hf.arguments import ExportArguments
from bert_hf.commands.export import export
from bert_hf.convert.loading import load_trained
from bert_hf.hub.push import push
from tests.hub.models import RECIPE_LAYOUTS, TEXTS

LONG_TEXT = "a good film " * 500 + "or not"
MASKED = ["AutoModel", "AutoModelForMaskedLM"]


@pytest.fixture
def check_routes(python, tmp_path):
    def check(routes, with_package):
        """`routes` maps the name to open to its source folder, and to whether it needs our code."""
        models = []
        for name, (source, own_code) in routes.items():
            if source.name == "classifier":
                task, classes = "text-classification", ["AutoModel", "AutoModelForSequenceClassification"]
            else:
                task, classes = "fill-mask", MASKED + ["AutoModelForPreTraining"] * own_code
            models.append({"name": str(name), "own_code": own_code, "auto_classes": classes, "task": task})
        request = {"with_package": with_package, "models": models, "texts": TEXTS, "long_text": LONG_TEXT}
        done = python(Path(__file__).with_name("routes.py"), json.dumps(request))
        assert "Do you wish to run" not in done.stdout
        answers = torch.load(tmp_path / "answers.pt")
        for model, (source, _) in zip(models, routes.values(), strict=True):
            compare(answers[model["name"]], source, **model)

    return check


@torch.no_grad()
def compare(answers, source, name, own_code, auto_classes, task):
    model, tokenizer = load_trained(source), AutoTokenizer.from_pretrained(source)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert torch.equal(answers["input_ids"], batch["input_ids"]), name
    for auto_class in auto_classes:
        expected = (model.encoder if auto_class == "AutoModel" else model)(**batch)[0]
        real = batch["attention_mask"].bool() if expected.dim() == 3 else ...
        assert_close(answers[auto_class]["output"][real], expected[real], atol=1e-4, rtol=0)
        # As in roberta-base, whose checkpoint has no pooler either.
        assert [key for key in answers[auto_class]["missing"] if not key.startswith("pooler.")] == []

    logits = model(**tokenizer("a [MASK] film" if task == "fill-mask" else LONG_TEXT, return_tensors="pt"))[0][0]
    best = (logits[2] if task == "fill-mask" else logits).softmax(-1).max().item()
    assert answers["pipeline"] == pytest.approx(best, abs=1e-5)
    assert "'score'" in answers["snippet"]
    if own_code and task == "fill-mask":
        assert len(answers["trained"]) == 3
        assert all(0 < moved < 0.01 and reloads for moved, reloads in answers["trained"].values())


def test_with_the_package(saved, check_routes):
    check_routes({saved[name]: (saved[name], True) for name in ("cornell", "classifier")}, with_package=True)


def test_without_the_package_offline(saved, check_routes, tmp_path):
    routes = {saved[name]: (saved[name], True) for name in ("modern", "classifier")}
    for recipe in RECIPE_LAYOUTS:
        export(ExportArguments(model_name_or_path=str(saved[recipe]), output_dir=str(tmp_path / recipe)))
        routes[tmp_path / recipe] = saved[recipe], False
    check_routes(routes, with_package=False)


def test_without_the_package_by_repo_id(saved, check_routes, hub, tmp_path):
    export(ExportArguments(model_name_or_path=str(saved["modern"]), output_dir=str(tmp_path / "export")))
    (tmp_path / "export/layers.py").write_text("the user's own")
    push(tmp_path / "export", "stock")
    assert "layers.py" not in hub.repos["tester/stock"].files
    push(saved["classifier"], "own")
    routes = {"tester/stock": (saved["modern"], False), "tester/own": (saved["classifier"], True)}
    check_routes(routes, with_package=False)
