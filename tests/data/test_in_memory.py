import dataclasses

import datasets
import numpy as np
import pandas as pd
import pytest

from bert_hf.arguments import ClassifyArguments, FileArguments, PredictArguments
from bert_hf.errors import InputError
from bert_hf.files.reading import read_corpus, read_examples
from bert_hf.files.writing import write_table
from bert_hf.recipes import with_recipe
from bert_hf.tasks.classification.labels import MULTI_LABEL, Labels
from tests.data.reading_support import column, labelled

ROWS = {"review": ["it was fine", "it was dull", "so so"], "sentiment": [1, 0, 1]}
source = FileArguments().source


def test_the_same_rows_have_the_fingerprint_of_a_file(tmp_path):
    pd.DataFrame(ROWS).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    kinds = [tmp_path / "a.jsonl", pd.DataFrame(ROWS, index=[9, 9, "x"]), datasets.Dataset.from_dict(ROWS)]
    assert len({read_examples(source(data)).fingerprint for data in kinds}) == 1
    assert len({read_corpus(source(data)).fingerprint for data in kinds}) == 1


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a", np.nan, np.int64(2)], [("a",), ("2",)]),
        (pd.Categorical(["b", None, "a"]), [("b",), ("a",)]),
        (pd.array([1, pd.NA, 0], "Int64"), [("1",), ("0",)]),
        (pd.array([True, pd.NA, False], "boolean"), [("true",), ("false",)]),
        ([np.array(["a", "b"]), None, np.array([])], [("a", "b"), ()]),
        ([{"b", "a"}, pd.NaT, (np.str_("c"),)], [("a", "b"), ("c",)]),
    ],
)
def test_cells_of_a_frame(cells, expected):
    examples = read_examples(source(pd.DataFrame({"text": ["one", "two", 3], "label": cells})))
    assert [tuple(row["label"]) for row in examples.dataset] == expected
    assert list(examples.dataset["text"]) == ["one", "3"]
    assert examples.place(1) == "the DataFrame, row 3"


def test_numbered_columns_and_flags():
    frame = pd.DataFrame([[1, "it was fine", 7], [0, "it was dull", 8]])
    arguments = ClassifyArguments(train_file=frame, text_column_names=[1], label_column_name=0)
    rows = labelled(arguments.training_source(), arguments.text_column_names, arguments.label_column_name)
    assert rows == [("it was fine", "1"), ("it was dull", "0")]
    flags = pd.DataFrame({"text": ["a", "b"], "spam": [True, False], "rude": [1.0, 1.0]})
    assert Labels.fit(read_examples(source(flags))) == Labels(MULTI_LABEL, ["spam", "rude"])


def test_a_frame_that_changed_in_place_is_read_again():
    frame = pd.DataFrame(ROWS)
    assert labelled(source(frame))[0] == ("it was fine", "1")
    frame.loc[0, "sentiment"] = 5
    assert labelled(source(frame))[0] == ("it was fine", "5")


def test_views_of_a_saved_data_set_are_told_apart(tmp_path):
    datasets.Dataset.from_dict(ROWS).save_to_disk(tmp_path)
    whole = datasets.load_from_disk(tmp_path)
    dull = whole.filter(lambda row: row["sentiment"] == 0)
    for view in (whole, whole.select([2, 0]), whole.select(range(2)), dull, whole.shuffle(seed=3).with_format("numpy")):
        assert labelled(source(view)) == [(row["review"], str(row["sentiment"])) for row in view]


def test_a_dataset_dict_gives_its_splits():
    whole = datasets.Dataset.from_dict(ROWS)
    withheld = datasets.Dataset.from_dict(ROWS | {"sentiment": [-1] * 3})
    arguments = ClassifyArguments(train_file=datasets.DatasetDict(train=whole, dev=whole.select([1]), test=withheld))
    assert len(labelled(arguments.training_source())) == 3
    assert read_examples(arguments.held_out_source("validation")).place(0) == "the data set (dev split), row 1"
    assert arguments.held_out_source("test") is None


def test_a_frame_can_stand_among_the_flags(tmp_path):
    frame = pd.DataFrame(ROWS)
    arguments = with_recipe(ClassifyArguments(train_file=frame, test_file=frame, recipe="sentiment"))
    assert dataclasses.asdict(arguments)["train_file"].data is frame
    assert arguments.held_out_source("validation") is None
    assert len(labelled(arguments.held_out_source("test"))) == 3
    given = PredictArguments(input_file=frame).input_file
    (tmp_path / "a.csv").touch()
    assert write_table(tmp_path / "a.csv", [{"review": column(source(given), "review")}], [given]) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"text": ["a"]}, "not dict"),
        (pd.DataFrame({"text": [], "label": []}), "the DataFrame has no rows"),
        (pd.DataFrame({"text": ["a"]}), "the DataFrame: no column of labels"),
        (["a text"], "a text: there is no such file"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(InputError, match=message):
        read_examples(source(data))
