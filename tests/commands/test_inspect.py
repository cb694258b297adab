import subprocess
import sys
import time

import pytest

from bert_hf.arguments import InspectArguments
from bert_hf.commands.inspect import inspect
from bert_hf.errors import InputError
from tests.data.reading_support import CASES

REVIEWS = "Review;Sentiment\nFine;pos\nDull;neg\n;neg\nWarm;POS\nGood;pos\n"


@pytest.fixture
def describe(tmp_path):
    def run(name, content, **flags):
        (tmp_path / name).write_text(content)
        return inspect(InspectArguments(train_file=[str(tmp_path / name)], **flags))

    return run


def test_labelled_rows(describe):
    rows = [("Fine", "pos"), ("Dull", "neg"), ("Warm", "pos"), ("Good", "pos")]
    assert describe("a.csv", REVIEWS) == {
        "rows": 4,
        "columns": ["Review", "Sentiment"],
        "text_columns": ["Review"],
        "label_column": "Sentiment",
        "problem_type": "single_label_classification",
        "label_counts": {"neg": 1, "pos": 3},
        "merges": ["The label 'POS' (1 row) is read as 'pos'; --keep_labels_apart prevents this."],
        "skipped": {"rows with no text": 1},
        "first_rows": [{"text": text, "label": [label]} for text, label in rows],
    }
    assert describe("a.txt", REVIEWS, keep_labels_apart=True)["label_counts"] == {"neg": 1, "POS": 1, "pos": 2}


def test_regression(describe):
    report = describe("a.csv", "text;score\na;1,5\nb;1,5\nc;3\n", problem_type="regression")
    assert report["targets"] == {"min": 1.5, "mean": 2, "max": 3}
    with pytest.raises(InputError, match="a.csv, row 3: the target 'high'"):
        describe("a.csv", "text;score\na;1,5\nb;high\n", problem_type="regression")


def test_corpus(describe):
    assert describe("a.txt", "Question, answer\ntwo\n\nthree\n") == {
        "rows": 3,
        "documents": 2,
        "pairs": 1,
        "characters": 24,
        "skipped": {},
        "first_rows": [
            {"text": "Question, answer", "document": 0},
            {"text": "two", "document": 0},
            {"text": "three", "document": 1},
        ],
    }


def test_a_table_without_labels_is_a_corpus(describe):
    report = describe("a.csv", "id,text\n1,one\n2,\n")
    assert (report["rows"], report["label_column"], report["skipped"]) == (1, None, {"rows with no text": 1})
    assert "--label_column_name" in report["note"]


def test_imports_nothing_slow(tmp_path):
    (tmp_path / "a.csv").write_text(REVIEWS)
    script = (
        "import sys; from bert_hf.commands.inspect import InspectArguments, inspect;"
        "inspect(InspectArguments(train_file=['a.csv']));"
        "print({'torch', 'transformers', 'datasets', 'pandas', 'openpyxl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("folder_a_class/train", {"neg": 6, "pos": 6}),
        ("file_a_class", {"neg": 10, "pos": 10}),
        ("fasttext.train", {"neg": 10, "pos": 10}),
        ("notes", None),
    ],
)
def test_layouts(name, counts):
    assert inspect(InspectArguments(train_file=[str(CASES / name)])).get("label_counts") == counts


def test_a_data_set_beside_files_is_refused(describe):
    with pytest.raises(InputError, match="either --train_file or --dataset_name"):
        describe("a.csv", REVIEWS, dataset_name="a/b")


@pytest.mark.parametrize("heading", ["note {}x", "same"])
def test_2000_text_columns_take_linear_time(describe, heading):
    header = ",".join(["text", "label", *(heading.format(number) for number in range(2000))])
    rows = [",".join(["some words here", label, *["more words here"] * 2000]) for label in "ab"]
    start = time.process_time()
    assert describe("a.csv", "\n".join([header, *rows]))["text_columns"] == ["text"]
    assert time.process_time() - start < 3  # comparing each column with each took five times that
