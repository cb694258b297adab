import shutil

import pytest
from huggingface_hub import ModelCard

from bert_hf.hub.card import CardText, write_card


@pytest.fixture
def card(saved, tmp_path):
    folder = shutil.copytree(saved["classifier"], tmp_path / "model")

    def write(**given):
        empty = {"base_model": None, "recipe": None, "dataset_name": None, "data": {}, "settings": {}, "metrics": {}}
        write_card(
            folder,
            CardText("Text classifier", "text-classification", '"A text."', ["no", "007", "a|b"]),
            **empty | given,
        )
        return ModelCard.load(folder / "README.md")

    return write


def test_the_card_has_its_metadata_and_figures(card):
    written = card(
        base_model="google-bert/bert-base-uncased",
        recipe="sentiment",
        dataset_name="stanfordnlp/imdb",
        data={"training samples": 19600},
        settings={"learning_rate": 2e-5},
        metrics={"eval_accuracy": 0.86125},
    )
    assert written.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-classification",
        "tags": ["bert-hf"],
        "base_model": "google-bert/bert-base-uncased",
        "datasets": ["stanfordnlp/imdb"],
    }
    for fact in (
        "`sentiment`",
        "19,600",
        "2e-05",
        "0.861",
        "(loss.png)",
        "transformers 5.17",
        "`no`",
        "`007`",
        r"`a\|b`",
    ):
        assert fact in written.text
    assert "confusion_matrix.png" not in written.text


def test_the_card_names_no_local_path_or_token(card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret/encoder").mkdir(parents=True)
    settings = {"hub_token": "secret", "output_dir": "secret", "files": ["secret/a.txt"], "cache": tmp_path / "secret"}
    for path in ("secret", "secret/encoder", str(tmp_path / "secret"), "../secret"):
        written = card(base_model=path, dataset_name=path, recipe=f"{path}.yaml", settings=settings)
        assert "secret" not in written.content
