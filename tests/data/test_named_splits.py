import logging

import datasets
import pytest

from bert_hf.arguments import ClassifyArguments, EvaluateArguments, InspectArguments
from bert_hf.commands.inspect import inspect
from bert_hf.errors import InputError
from tests.data.reading_support import CASES, labelled

CSV = [str(CASES / "totals_row.csv")]


@pytest.fixture(params=["saved", "hub"])
def data(request, tmp_path, monkeypatch):
    """The flags that name a data set with these labels in each split. A row's text is the name of its split."""

    def make(**labels):
        splits = datasets.DatasetDict(
            {name: datasets.Dataset.from_dict({"text": [name] * 2, "label": cells}) for name, cells in labels.items()}
        )
        splits.save_to_disk(tmp_path / "saved")
        monkeypatch.setattr(datasets, "load_dataset", lambda *_: splits)
        return {"train_file": [str(tmp_path / "saved")]} if request.param == "saved" else {"dataset_name": "a/b"}

    return make


def test_split_names_are_honoured(data, tmp_path):
    flags = data(train_sft=[0, 1], validation_matched=[0, 1], test=[0, 1], test_sft=[0, 1])
    names = {"train_split_name": "train_sft", "validation_split_name": "validation_matched"}
    arguments = ClassifyArguments(**flags, **names, test_split_name="test_sft")
    sources = [arguments.training_source(), arguments.held_out_source("validation"), arguments.held_out_source("test")]
    assert [labelled(source)[0][0] for source in sources] == ["train_sft", "validation_matched", "test_sft"]
    assert inspect(InspectArguments(**flags, train_split_name="test"))["first_rows"][0]["text"] == "test"
    source = EvaluateArguments(test_split_name="test_sft").split_source([str(tmp_path / "saved")], "test")
    assert labelled(source)[0][0] == "test_sft"
    with pytest.raises(InputError, match="no split 'train', only train_sft.*--train_split_name"):
        inspect(InspectArguments(**flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"validation_split_name": "dev"}, "no split 'dev', only train, test. Choose one with --validation_split_name"),
        ({"validation_split_name": "train"}, "also the split to train on"),
        ({"validation_split_name": "test", "validation_split_percentage": 5}, "Give either"),
        ({"validation_split_name": "test", "validation_file": CSV}, "--validation_split_name chooses among"),
        ({"validation_split_name": "test", "train_file": CSV, "dataset_name": None}, "--validation_split_name chooses"),
        ({"train_split_name": "test", "train_file": CSV, "dataset_name": None}, "--train_split_name chooses among"),
    ],
)
def test_split_names_are_refused_and_never_ignored(data, flags, message):
    with pytest.raises(InputError, match=message):
        labelled(ClassifyArguments(**data(train=[0, 1], test=[0, 1]) | flags).held_out_source("validation"))


def test_the_training_split_is_not_also_held_out(data):
    arguments = ClassifyArguments(**data(train=[0, 1], test=[0, 1]), train_split_name="test")
    assert arguments.held_out_source("test") is None


@pytest.mark.parametrize(("train", "test"), [([0, 1], [-1, -1]), ([0.5, 4.0], [-1.0, -1.0])])
def test_a_withheld_split_is_skipped_with_a_line(data, caplog, train, test):
    with caplog.at_level(logging.INFO, "bert_hf"):
        assert ClassifyArguments(**data(train=train, test=test)).held_out_source("test") is None
    assert "Skipping the test split: its labels are withheld" in caplog.text


def test_minus_one_as_a_class_is_not_withheld(data):
    source = ClassifyArguments(**data(train=[-1, 1], test=[-1, -1])).held_out_source("test")
    assert labelled(source) == [("test", "-1")] * 2
