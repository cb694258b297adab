import json
import random

import datasets
import numpy as np
import pytest

from bert_hf.errors import InputError
from bert_hf.files.reading import Source, read_examples
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Labels, are_withheld
from tests.data.reading_support import CASES, source_of


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Examples with these label cells, read from JSON Lines. Bytes are written as they are."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def read(*cells):
        written = (cell.decode() if isinstance(cell, bytes) else json.dumps(cell) for cell in cells)
        (tmp_path / "rows.jsonl").write_text("".join(f'{{"text": "a", "label": {cell}}}\n' for cell in written))
        return read_examples(Source((str(tmp_path / "rows.jsonl"),)))

    return read


@pytest.mark.parametrize(
    ("cells", "names", "classes"),
    [
        ([5, 1, 3], ["1", "3", "5"], [2, 0, 1]),
        ([1, -1], ["-1", "1"], [1, 0]),
        (["10", "9", "20"], ["9", "10", "20"], [1, 0, 2]),
        ([0, None, 1, " "], ["0", "1"], [0, 1]),
        ([True, False], ["false", "true"], [1, 0]),
        (["007", "7", "NA", "None"], ["007", "7", "NA", "None"], [0, 1, 2, 3]),
        ([b"1.10", b"1.1"], ["1.1", "1.10"], [1, 0]),
        (["c10", "C9", "a"], ["a", "C9", "c10"], [2, 1, 0]),
        (["Arts, crafts", "Food"], ["Arts, crafts", "Food"], [0, 1]),
        (["caf\u00e9", "cafe\u0301", "tea"], ["café", "tea"], [0, 0, 1]),
    ],
)
def test_classes_come_back_as_written(examples, cells, names, classes):
    rows = examples(*cells)
    labels = Labels.fit(rows)
    assert (labels.problem_type, labels.names, labels.merges) == (SINGLE_LABEL, names, [])
    assert labels.encode(rows).tolist() == classes
    assert labels.encode(rows).dtype == np.int64


@pytest.mark.parametrize(("usual", "other"), [("Pos", "pos"), ("pos", " pos "), ("1", "1.0"), ("pos", "ｐｏｓ.")])
def test_merges_are_reported_and_can_be_prevented(examples, usual, other):
    rows = examples(other, usual, usual, "zero")
    labels = Labels.fit(rows)
    assert labels.names == [usual, "zero"]
    assert labels.encode(rows).tolist() == [0, 0, 0, 1]
    [merge] = labels.merges
    assert f"{other!r} (1 row) is read as {usual!r}" in merge
    apart = Labels.fit(rows, keep_apart=True)
    assert [apart.names[number] for number in apart.encode(rows)] == [other, usual, usual, "zero"]


def test_saved_names_serve_a_test_file(examples):
    labels = Labels(SINGLE_LABEL, ["a", "b", "c"])
    assert labels.encode(examples("C", "a")).tolist() == [2, 0]
    with pytest.raises(InputError, match="rows.jsonl, row 3: the label 'd' is new"):
        labels.encode(examples("a", None, "d"))


@pytest.mark.parametrize(
    ("cells", "problem_type"),
    [
        ([["b", "a"], ["c"], []], None),
        (["['b', 'a']", '["c"]', "[]"], None),
        (["['b' 'a']", "['c']", "[]"], None),
        (["b, a", "c", ","], MULTI_LABEL),
        (["b|a|b", "c", "|"], MULTI_LABEL),
    ],
)
def test_multi_label(examples, cells, problem_type):
    rows = examples(*cells)
    labels = Labels.fit(rows, problem_type)
    assert labels == Labels(MULTI_LABEL, ["a", "b", "c"])
    assert labels.encode(rows).tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert labels.encode(rows).dtype == np.float32


def test_a_comma_may_be_part_of_one_of_several_labels(examples):
    labels = Labels.fit(examples("Arts, crafts|Food", "Arts, crafts"), MULTI_LABEL)
    assert labels.names == ["Arts, crafts", "Food"]
    assert labels.encode(examples("Arts, crafts")).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("cells", "targets"),
    [
        ([1, 2.5, "-.5", "1e3", "1.250"], [1, 2.5, -0.5, 1000, 1.25]),
        (["1,5", "2", "1,250", "1.234,5", "1\u00a0234,5"], [1.5, 2, 1.25, 1234.5, 1234.5]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
    ],
)
def test_regression_targets(examples, cells, targets):
    rows = examples(*cells)
    encoded = Labels.fit(rows, REGRESSION).encode(rows)
    assert (encoded.tolist(), encoded.dtype) == (targets, np.float32)


@pytest.mark.parametrize(
    ("cells", "problem_type", "message"),
    [
        (["a", "A"], None, "only one class"),
        ([["a"], ["a", "b"]], SINGLE_LABEL, "row 2: this row has 2 labels"),
        (["a", "b", "a|b"], None, r"row 3: 'a\|b' looks like several labels"),
        ([[0, 1, 0], [1, 1, 0]], None, "a flag for each class"),
        ([number + 0.25 for number in range(30)], None, "--problem_type regression"),
        ([{"name": "a"}, {"name": "b"}], None, "holds objects"),
        ([1, 1.0], REGRESSION, "same target"),
        ([1, "n/a"], REGRESSION, "row 2: the target 'n/a'"),
        ([1, "1e99"], REGRESSION, "row 2: the target '1e99'"),
        (["1.5", "2.5", "3,5"], REGRESSION, "row 3: the target '3,5'"),
        (["7", "1,234"], REGRESSION, "row 2: .* may mean 1.234 or 1234"),
    ],
)
def test_refusals(examples, cells, problem_type, message):
    with pytest.raises(InputError, match=message):
        Labels.fit(examples(*cells), problem_type)


@pytest.mark.parametrize("seed", range(10))
def test_names_do_not_depend_on_row_order(examples, seed):
    rng = random.Random(seed)
    cells = ["x", "y", *rng.choices(["a", "A", " a", "1", "1.0", "01", "-1", "b2", "B10"], k=12)]
    assert Labels.fit(examples(*cells)) == Labels.fit(examples(*rng.sample(cells, len(cells))))


def test_unique_labels_are_refused_and_few_shot_sets_have_a_way_through(examples):
    with pytest.raises(InputError, match=f"60 rows have 60 different labels.*look like ids.*{SINGLE_LABEL}"):
        Labels.fit(read_examples(source_of(CASES / "unique_labels.csv")))
    intents = [f"intent {number}" for number in range(77)]
    assert Labels.fit(examples(*intents, *intents[:30]), SINGLE_LABEL).names == intents
    assert Labels.fit(examples(*intents, *intents)).names == intents


def test_totals_row_in_any_language_is_named(examples):
    rows = examples(*["pos", "neg"] * 5, 10)
    with pytest.raises(InputError, match="row 11: the label '10' is the only number among words"):
        Labels.fit(rows)
    assert Labels.fit(rows, SINGLE_LABEL).names == ["10", "neg", "pos"]
    with pytest.raises(InputError, match="row 1: .* as in a row of units"):
        Labels.fit(examples("(stars)", *[1, 5] * 5))


def test_are_withheld(examples):
    assert are_withheld(examples(-1, -1.0), Labels(SINGLE_LABEL, ["0", "1"]))
    assert are_withheld(examples(-1.0, -1.0), Labels(REGRESSION, ["value"]))
    assert not are_withheld(examples(-1, 1))
    assert not are_withheld(examples(-1, -1), Labels(SINGLE_LABEL, ["-1", "1"]))


@pytest.fixture(params=["saved", "rows.parquet"])
def with_class_names(request, tmp_path):
    def read(names, cells):
        kind = datasets.ClassLabel(names=names)
        kind = datasets.List(kind) if isinstance(cells[0], list) else kind
        features = datasets.Features(text=datasets.Value("string"), label=kind)
        rows = datasets.Dataset.from_dict({"text": ["a"] * len(cells), "label": cells}, features)
        (rows.save_to_disk if request.param == "saved" else rows.to_parquet)(tmp_path / request.param)
        return read_examples(source_of(tmp_path / request.param))

    return read


@pytest.mark.parametrize("names", [["World", "Sports", "Unused", "Business"], ["b", "B", "2", "1"]])
def test_class_label_keeps_its_order_and_ids(with_class_names, names):
    rows = with_class_names(names, [3, 0, 1])
    labels = Labels.fit(rows)
    assert (labels.names, labels.encode(rows).tolist()) == (names, [3, 0, 1])


def test_class_label_lists_keep_their_order(with_class_names):
    rows = with_class_names(["z", "y", "x"], [[0, 2], []])
    assert Labels.fit(rows).encode(rows).tolist() == [[1, 0, 1], [0, 0, 0]]


def test_class_label_of_minus_ones_is_withheld(with_class_names):
    rows = with_class_names(["bad", "good"], [-1, -1])
    assert are_withheld(rows)
    with pytest.raises(InputError, match="the labels are withheld"):
        Labels.fit(rows)
