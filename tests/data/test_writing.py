import csv
import json
import random
from contextlib import nullcontext

import openpyxl
import pyarrow.parquet as pq
import pytest

from bert_hf.errors import InputError
from bert_hf.files.reading import Source, open_table, read_examples
from bert_hf.files.writing import refuse_overwriting_inputs, write_table
from bert_hf.tasks.classification.labels import Labels
from tests.data.reading_support import CASES, column, run_with_a_full_disk, source_of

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
    formulas = ["=1+1", " =A1", "+SUM(A1)", "-2+3", "@SUM(A1)", "+A1", "-cmd|' /C calc'!A0", "+1+\nSUM (2)", "-(1)*B2"]
    formulas += ["-not bad", "+44 20 7946 0000", "+ve", "--", "@home", "-5 to 0", "- a list item"]
    labels = ["-1", "+1", "-0.5", "a=b", "-5%", "-1e-5", "="]
    for name in ("a.csv", "a.xlsx"):
        write_table(tmp_path / name, [{"text": formulas + labels}])
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines(keepends=True))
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


def test_passed_through_cells_are_unchanged_but_for_the_guard(tmp_path):
    write_table(tmp_path / "a.csv", open_table(source_of(CASES / "passed_through.csv")).batches())
    expected = (CASES / "passed_through.csv").read_text().replace("+00", "'+00").replace("@shop", "'@shop")
    assert (tmp_path / "a.csv").read_text() == expected


def test_odd_labels_are_read_back_from_predictions(tmp_path):
    source = source_of(CASES / "odd_labels.csv")
    [batch] = open_table(source).batches()
    write_table(tmp_path / "a.csv", [batch | {"prediction": batch["label"]}])
    assert "'=1+1" in (tmp_path / "a.csv").read_text("utf-8")
    labels = Labels.fit(read_examples(source))
    read_back = labels.encode(read_examples(source_of(tmp_path / "a.csv")))
    assert [labels.names[number] for number in read_back] == batch["label"]


def test_an_apostrophe_in_a_users_own_file_stays(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n'=1+1,a\n")
    assert column(source_of(tmp_path / "a.csv"), "text") == ["'=1+1"]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_guarding_is_undone_exactly(tmp_path, name):
    rng = random.Random(name)
    pieces = ["'", "=", "+", "-", "@", "1", "A1", "SUM(", ")", " ", "|", "!", "word"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(900)]
    write_table(tmp_path / name, [{"text": texts, "prediction": ["a"] * 900}])
    assert column(source_of(tmp_path / name), "text") == texts


@pytest.mark.parametrize(
    ("name", "rows"), [("a.xlsx", 1), ("a.xlsx", 3000), ("a.csv", 3000), ("a.jsonl.zst", 3000), ("a.parquet", 3000)]
)
def test_a_write_error_names_file_and_cause(tmp_path, name, rows):
    batch = f"{{'text': [str(random.random()) for _ in range({rows})]}}"
    [message] = run_with_a_full_disk(f"write_table({str(tmp_path / name)!r}, [{batch}])", 2000).splitlines()
    assert message.startswith(f"Cannot write {tmp_path / name}: File too large")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("output", "given", "is_refused"),
    [
        ("model/config.json", "model", True),
        ("model/README.md", "model", True),
        ("model/new.csv", "model", False),
        ("hard_link", "model", True),
        ("data/a.csv", "model", True),  # which links to it
        ("data", "data/*.csv", True),
        ("data/a.csv", "user/hub-model", False),
        ("data/out/mistakes.csv", "data", False),
        ("data/out/mistakes.csv", "data/out/mistakes.csv", True),
        ("data/out/mistakes.csv", "data/out", True),
    ],
)
def test_refuse_overwriting_inputs(tmp_path, monkeypatch, output, given, is_refused):
    monkeypatch.chdir(tmp_path)
    for name in ("model/config.json", "model/README.md", "data/a.csv", "data/out/mistakes.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "hard_link").hardlink_to(tmp_path / "model/config.json")
    (tmp_path / "model/link").symlink_to(tmp_path / "data/a.csv")
    with pytest.raises(InputError, match="also the input") if is_refused else nullcontext():
        refuse_overwriting_inputs([tmp_path / output], [given], "data/out")
