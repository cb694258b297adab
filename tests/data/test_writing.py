import csv
import json
import random

import openpyxl
import pyarrow.parquet as pq
import pytest

from bert_hf.data.reading import Source, open_table
from bert_hf.data.writing import write_table
from bert_hf.errors import InputError

NAMES = [
    "a.csv",
    "a.tsv",
    "a.jsonl",
    "a.json",
    "a.parquet",
    "A.XLSX",
    "a.csv.gz",
    "a.tsv.bz2",
    "a.json.xz",
    "a.csv.zst",
]
MIXED = [
    {"id": [None, None], "score": [1, None], "note": ["x", "y"], "prediction": [[], []]},
    {"id": [7, 2**60], "score": [0.5, float("nan")], "note": [3, None], "prediction": [["é"], ["a", "b"]]},
]


@pytest.mark.parametrize("name", NAMES)
def test_what_is_written_is_read_back(tmp_path, name):
    rng = random.Random(name)
    pieces = ["word", "é", "😀", ",", ";", '"', "\\", " ", "\n", "\x1b", "<&>", "\u2028"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 9))) for _ in range(60)]
    batches = [{"text": texts[start : start + 20], "prediction": ["-1"] * 20} for start in (0, 20, 40)]
    assert write_table(tmp_path / "new" / name, iter(batches)) == 60
    assert list(open_table(Source((str(tmp_path / "new"),))).batches()) == [{"text": texts, "prediction": ["-1"] * 60}]


def test_cells_of_every_kind(tmp_path):
    for name in NAMES[:6]:
        write_table(tmp_path / name, MIXED)
    assert pq.read_table(tmp_path / "a.parquet").drop_columns("score").to_pydict() == {
        "id": [None, None, 7, 2**60],
        "note": ["x", "y", "3", None],
        "prediction": [[], [], ["é"], ["a", "b"]],
    }
    assert pq.read_table(tmp_path / "a.parquet")["score"].to_pylist()[:3] == [1, None, 0.5]
    last = {"id": 2**60, "score": None, "note": None, "prediction": ["a", "b"]}
    assert json.loads((tmp_path / "a.json").read_bytes())[-1] == last
    assert (tmp_path / "a.csv").read_bytes().splitlines()[-1] == b'1152921504606846976,,,"[""a"", ""b""]"'
    assert list(openpyxl.load_workbook(tmp_path / "A.XLSX").active.values)[-1] == (str(2**60), None, None, '["a", "b"]')


def test_formulas_stay_text(tmp_path):
    formulas, labels = ["=1+1", " =A1", "+SUM(A1)", "-2+3", "@SUM(A1)"], ["-1", "+1", "-0.5", "+ve", "--", "a=b"]
    for name in ("a.csv", "a.xlsx"):
        write_table(tmp_path / name, [{"text": formulas + labels}])
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["text"] for row in rows] == [f"'{formula}" for formula in formulas] + labels
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in formulas + labels]


@pytest.mark.parametrize("name", NAMES)
def test_a_failure_leaves_the_earlier_file(tmp_path, name):
    def batches():
        yield {"text": ["a"]}
        raise KeyboardInterrupt

    (tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_table(tmp_path / name, batches())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "earlier")]


@pytest.mark.parametrize("given", ["in.csv", "*.csv", ".", "link.tsv"])
def test_never_over_an_input(tmp_path, given):
    (tmp_path / "in.csv").write_text("text\na\n")
    (tmp_path / "link.tsv").symlink_to(tmp_path / "in.csv")
    with pytest.raises(InputError, match="also the input"):
        write_table(tmp_path / "in.csv", iter(pytest.fail, None), [str(tmp_path / given)])


@pytest.mark.parametrize(
    ("name", "message"), [("a.txt", "which format"), ("a.xlsx.gz", "which format"), ("a.xlsx", "Row 2 .* 32,767")]
)
def test_refusals(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_table(tmp_path / name, [{"text": ["x" * 40_000]}])
    assert not list(tmp_path.iterdir())
