import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import unicodedata

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bert_hf.arguments import PretrainArguments
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, cache, files, find_text_columns, open_table, read_corpus, read_examples
from tests.data import reading_support
from tests.data.reading_support import CASES, column, documents, labelled, run_with_a_full_disk, source_of

save = reading_support.save

ROWS = [
    ("A fine, warm café film", "pos"),
    ('He said "no"; twice', "neg"),
    ("Two\nlines", "pos"),
    ("NA", "null"),
    ("007", "007"),
    ("One\u0085sample\u2028still [SEP]", "None"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return text.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file)
    return file.getvalue()


CLEAN = delimited()
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


SAME_AS_CLEAN = {
    "wide.csv": CLEAN.encode("utf-16"),
    "comma.csv": CLEAN,
    "semicolon.csv": delimited(delimiter=";"),
    "tab.csv": delimited(delimiter="\t"),
    "quoted.tsv": delimited(delimiter="\t"),
    "exported.txt": delimited(delimiter="\t"),
    "all quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "spaced.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "declared.csv": "sep=;\n" + delimited(delimiter=";"),
    "mark.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "empty rows.csv": delimited([(), *ROWS[:2], ("", ""), (" ",), *ROWS[2:], ("", "")]),
    "empty columns.csv": delimited([(*row, "", "") for row in ROWS], ("text", "label", "", "")),
    "empty fields.csv": delimited([(*row, "") for row in ROWS]),
    "title.csv": "Reviews\n\n" + CLEAN,
    "padded title.csv": "Reviews of May;\n;\n" + delimited(delimiter=";"),
    "details.csv": "Title,Reviews of May\nExported,2024-05-01\n\n" + CLEAN,
    "header case.csv": delimited(header=(" Text", "LABEL ")),
    "other names.csv": "Kritiken, Mai\n\n" + delimited(header=("Satz", "label"), delimiter=";"),
    "index.csv": delimited([(number, *row) for number, row in enumerate(ROWS)], ("", "text", "label")),
    "joined.csv": delimited(ROWS[:3]) + "\ufeff" + delimited(ROWS[3:]),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "données [1] (2).CSV": CLEAN,
    "sheet.xlsx": workbook([["Reviews"], [], ["Text", "Label"], *ROWS]),
    "notes.xlsx": workbook([["Read me"]], [["text", "label"], [*ROWS[0], "a remark"], *ROWS[1:]]),
    "lines.jsonl": "\ufeff" + JSON_LINES + "\n",
    "lines.json": JSON_LINES,
    "array.json": json.dumps(RECORDS, indent=2),
    "table.parquet": parquet(RECORDS),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
    "packed.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "packed.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_reads_as_the_clean_file(save, name):
    source = save(name, SAME_AS_CLEAN[name])
    assert labelled(source) == ROWS
    assert documents(source) == [(text, number, False) for number, (text, _) in enumerate(ROWS)]


REFUSED = {
    "late.csv": (b"text,label\n" + b"fine,a\n" * 200_000 + b"caf\xe9,b\n", "line 200002: .*--encoding"),
    "windows.csv": ("text,label\nfine,a\ncafé,b\n".encode("cp1252"), r"line 3: .*--encoding"),
    "no header.csv": (delimited(header=None), r"row 1: .*no header.*--column_names"),
    "no header, short.csv": ("good,pos\nbad,neg\nfine,pos\n", "no header"),
    "no header, known word.csv": ("why,question\nbecause,answer\nhow,question\n", "no header"),
    "fields.csv": ('text,label\n"a\nb",x\nfine, thanks,pos\n', "row 4: too many fields"),
    "fields everywhere.csv": ("text,label\na, b,x\nc, d,y\ne, f,x\n", "row 2: too many fields"),
    "fields, last empty.csv": ("text,label,note\nfine,a,\nfine, thanks,b,\n", "row 3: too many fields"),
    "quote.csv": ('text,label\nfine,a\n"open,b\nlast,a\n', "row 3: a quote"),
    "texts.csv": ("title,body,label\nA film,It was long,a\n", r"several .*'title', 'body'.*--text_column_names"),
    "long other.csv": ("title,Inhalt,label\nA film,Er war viel zu lang,a\n", "several columns may hold the text"),
    "labels.csv": ("text,category,rating\nfine,toys,5\n", r"several .*'category', 'rating'.*--label_column_name"),
    "label id.csv": ("text,label_id,site\nfine,1,web\n", "several columns may hold the labels"),
    "addresses.csv": (delimited([("fine", f"/{n}") for n in range(30)], ("text", "url")), "no column of labels"),
    "no text.csv": ("id,label,score\n1,a,0.5\n", "too few columns of text"),
    "empty.csv": ("", "is empty"),
    "header only.csv": ("text,label\n", "no rows"),
    "empty.jsonl": ("", "no rows"),
    "unlabelled.csv": ("text,label\nfine,\n", "no row has both"),
    "binary.csv": (random.Random(0).randbytes(5000), "binary"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-20], "cannot be read"),
    "cut.csv.zst": (SAME_AS_CLEAN["packed.csv.zst"][:-20], "cannot be read"),
    "text.parquet": (CLEAN, "cannot be read"),
    "text.xlsx": (CLEAN, "cannot be read"),
    "sheets.xlsx": (workbook(*[[["text", "label"], *ROWS]] * 2), "several sheets"),
    "broken.jsonl": (JSON_LINES + '{"text": "cut\n', "line 7: this is not valid JSON"),
    "cut.json": (json.dumps(RECORDS)[:-1], "no closing"),
    "lists.jsonl": ('["a", "x"]\n["b", "y"]\n', "line 2: there is more"),
    "by column.json": ('{"text": {"0": "a"}, "label": {"0": "x"}}', "orient='records'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_file_and_cause(save, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message) as refusal:
        read_examples(save(name, content))
    assert name in str(refusal.value)


def test_a_lone_first_word_is_not_taken_for_a_header(save):
    content = "Great\nI loved this film\nToo long by half\n"
    with pytest.raises(InputError, match=r"row 1: \['Great'\] looks like data"):
        open_table(save("a.csv", content))
    assert len(next(open_table(save("b.csv", content, column_names=("text",))).batches())["text"]) == 3
    assert open_table(save("c.csv", content), ["great"]).columns == ["Great"]
    for name in ("Reviews", "raw_text"):
        assert open_table(save(f"{name}.csv", content.replace("Great", name))).columns == [name]


def test_flags_mend_what_was_refused(save):
    assert labelled(save("a.csv", REFUSED["windows.csv"][0], encoding="cp1252")) == [("fine", "a"), ("café", "b")]
    assert labelled(save("wide.csv", CLEAN.encode("utf-16-le"), encoding="utf-16-le")) == ROWS
    with pytest.raises(InputError, match="narrow.csv: this is not utf-16 text"):
        read_examples(save("narrow.csv", CLEAN, encoding="utf-16"))
    assert labelled(save("b.csv", delimited(header=None), column_names=("text", "label"))) == ROWS
    assert labelled(save("c.csv", CLEAN, column_names=("mine", "yours")), ["mine"], "yours") == ROWS
    assert labelled(save("d.csv", delimited(header=("How was it?", "Mood"))), ["how was it?"]) == ROWS
    assert labelled(save("e.csv", REFUSED["texts.csv"][0]), [" BODY"]) == [("It was long", "a")]
    with pytest.raises(InputError, match=r"no column 'txt'.*\['text', 'label'\]"):
        read_examples(save("f.csv", CLEAN), ["txt"])
    with pytest.raises(InputError, match="--encoding utf-9"):
        save("g.csv", CLEAN, encoding="utf-9")


@pytest.mark.parametrize(
    "texts",
    [
        ['"Opened only', "plain", 'closed only"'],  # valid as one quoted cell, which would swallow two rows
        ['"Whole"', 'said "this"'],
        ['"Starts" so', "plain"],
        ['"A whole title"', "some plain words"],  # valid as quoting, but no program quotes one and not the other
        ["plain"] * 1500 + ['"Late', "last"],
    ],
)
def test_tsv_quotes_are_text(save, texts):
    source = save("glue.tsv", "\ufeffsentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert labelled(source) == [(text, "1") for text in texts]


@pytest.mark.parametrize(
    ("header", "texts", "label"),
    [
        ("Quality,#1 ID,#2 ID,#1 String,#2 String", ["#1 String", "#2 String"], "Quality"),
        ("label,idx,n,sentence1,sentence2", ["sentence1", "sentence2"], "label"),
        ("gold_label,pairID,id,premise,hypothesis", ["premise", "hypothesis"], "gold_label"),
        ("sentiment,review_id,year,summary_of,text", ["text"], "sentiment"),
    ],
)
def test_columns_are_found(save, header, texts, label):
    examples = read_examples(save("a.csv", f"{header}\n1,7,8,It is so,So it is\n0,9,10,It is not,Not at all\n"))
    assert (examples.text_columns, examples.label_column) == (texts, label)
    assert examples.dataset[0].get("text_pair") == ("So it is" if texts[1:] else None)


def test_columns_for_prediction(save):
    table = open_table(save("a.csv", "Body,Title\nIt was long,A film\n"))
    assert find_text_columns(table, None, preferred=["title"], count=1) == ["Title"]
    assert find_text_columns(table, ["body"], preferred=["title"], count=1) == ["Body"]
    assert find_text_columns(open_table(save("a.txt", "fine\n")), None, preferred=["review"], count=1) == ["text"]
    with pytest.raises(InputError, match="two text columns"):
        find_text_columns(table, ["body"], count=2)


def test_training_skips_the_rows_that_prediction_keeps(save):
    source = save("a.csv", "text,label\n fine ,a\n,b\nunsure,\nshort\nlast,b\n")
    examples = read_examples(source)
    assert examples.dataset.to_dict() == {"text": ["fine", "last"], "label": [["a"], ["b"]], "row": [2, 6]}
    assert examples.skipped == {"rows with no text": 1, "rows with no label": 2}
    assert column(source, "text") == [" fine ", "", "unsure", "short", "last"]
    assert column(save("b.csv", "text\none\n\ntwo\n\n"), "text") == ["one", None, "two"]
    assert column(save("c.txt", "one\n\ntwo\n"), "text") == ["one", "", "two"]


def test_json_keys_may_come_late_and_half_an_emoji_is_replaced(save):
    source = save("a.jsonl", '{"text": "a"}\n' * 1500 + '{"text": "b \\ud83d", "extra": 1}\n')
    assert column(source, "extra") == [None] * 1500 + [1]
    assert documents(source)[-1] == ("b \ufffd", 1500, False)


def test_folders_and_globs(save, tmp_path):
    save("data/1.csv", delimited(ROWS[:3]))
    save("data/2.tsv", delimited([row[::-1] for row in ROWS[3:]], ("Label", "Text"), delimiter="\t"))
    save("data/README.md", "Not data")
    save("data/.DS_Store", bytes(100))
    for names in (["data"], ["data/*.?sv"], ["data/1.csv", "data"]):
        source = Source(tuple(str(tmp_path / name) for name in names))
        assert labelled(source) == ROWS
        assert column(source, "label") == [label for _, label in ROWS]
    assert read_examples(source).place(3) == f"{tmp_path}/data/2.tsv, row 2"
    save("data/3.csv", "sentence,label\nfine,a\n")
    with pytest.raises(InputError, match="3.csv has no column 'text'"):
        read_examples(Source(source.files))
    with pytest.raises(InputError, match="no such file"):
        read_corpus(Source((str(tmp_path / "*.missing"),)))


def test_saved_and_hub_data_sets(save, tmp_path, monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    splits = datasets.DatasetDict(
        {
            name: datasets.Dataset.from_dict({"text": [name, "b"], "label": labels}, features)
            for name, labels in {"train": [1, 0], "dev": [0, -1], "test": [-1, -1]}.items()
        }
    )
    splits.save_to_disk(tmp_path / "all")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: {("a/b", "c"): splits}[name, config])
    for source in (Source((str(tmp_path / "all"),)), Source(dataset_name="a/b", dataset_config_name="c")):
        assert labelled(source) == [("train", "good"), ("b", "bad")]
        assert labelled(source.with_split("validation")) == [("dev", "bad")]
        assert source.with_split("test") is None
    splits["train"].to_parquet(tmp_path / "train.parquet")
    for source in (Source((str(tmp_path / name),)) for name in ("all/train", "train.parquet")):
        assert labelled(source) == [("train", "good"), ("b", "bad")]
        assert source.with_split("validation") is None


def test_blank_lines_end_documents(save, tmp_path):
    source = save("texts/a.txt", "\ufeffone\r\ntwo \r\n \r\n\r\nthree\u0085\u2028four")
    assert documents(source) == [("one", 0, False), ("two", 0, True), ("three\u0085\u2028four", 1, False)]
    assert documents(save("texts/b", "\nfive\nsix\n\n\n")) == [("five", 0, False), ("six", 1, False)]
    assert [row[1] for row in documents(Source((str(tmp_path / "texts"),)))] == [0, 0, 1, 2, 3]
    with pytest.raises(InputError, match="is empty"):
        read_corpus(save("c.txt", "\n \n"))


@pytest.mark.parametrize("encoding", ["iso-8859-1", "utf-8", "utf-8-sig"])
def test_cornell(save, tmp_path, encoding):
    texts = ["Café?", "Yes.", "", "No.", "So +++$+++ be it", ""]
    lines = "".join(f"L{n} +++$+++ u0 +++$+++ m0 +++$+++ KAT +++$+++ {text}\n" for n, text in enumerate(texts))
    talks = "".join(
        f"u0 +++$+++ u1 +++$+++ m0 +++$+++ {cited}\n" for cited in (["L0", "L1", "L2", "L3"], ["L5"], ["L4", "L1"])
    )
    alone = save("cornell/movie_lines.txt.gz", gzip.compress(lines.encode(encoding)))
    save("cornell/movie_conversations.txt", talks)
    save("cornell/chameleons.pdf", bytes(100))
    source = source_of(tmp_path / "cornell")
    expected = [("Café?", 0, False), ("Yes.", 0, True), ("No.", 0, False), (texts[4], 1, False), ("Yes.", 1, True)]
    assert documents(source) == expected
    assert read_corpus(source).skipped == {"empty utterances": 2, "pairs with an empty utterance": 2}
    with pytest.raises(InputError, match="one file of the Cornell corpus"):
        read_corpus(alone)
    save("cornell/movie_conversations.txt", talks.replace("L4", "L9"))
    with pytest.raises(InputError, match="movie_conversations.txt, line 3: the conversation cites L9"):
        read_corpus(source)


@pytest.mark.parametrize(("name", "start"), [("a.txt", "fine\n"), ("a.csv", "text\n"), ("a.jsonl", '"a"\n"')])
def test_a_line_past_the_limit_is_refused(save, name, start):
    with pytest.raises(InputError, match="row 2: one line or cell has over 32,000,000"):
        read_corpus(save(name, start + "x" * (files.MAX_CHARACTERS + 1)))


def test_a_book_fits_in_a_cell(save):
    book = 'War, and "peace".\n' * 20_000 + "End"
    assert labelled(save("a.csv", delimited([(book, "long")]))) == [(book, "long")]


def test_cache_follows_content(save, monkeypatch):
    source = save("a.txt", "one\n")
    first, status = read_corpus(source), os.stat(source.files[0])  # noqa: PTH116
    assert read_corpus(save("b.txt.gz", gzip.compress(b"one\r\n"))).fingerprint == first.fingerprint
    save("a.txt", "two\n")
    os.utime(source.files[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert documents(source) == [("two", 0, False)]
    assert read_corpus(source).fingerprint != first.fingerprint
    monkeypatch.setattr(cache, "_write", None)
    assert read_corpus(save("renamed.txt", "one\n")).dataset.cache_files == first.dataset.cache_files


def test_cache_of_a_killed_run_is_not_trusted(save, tmp_path):
    source = save("a.txt", "one\n")
    read_corpus(source)
    [rows] = tmp_path.glob("cache/**/*.arrow/*.arrow")
    rows.rename(rows.with_suffix(".unfinished")).write_bytes(b"half")
    assert documents(source) == [("one", 0, False)]


@pytest.mark.parametrize("seed", range(40))
def test_what_a_library_writes_is_read_back_at_any_block_size(save, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "BLOCK_SIZE", rng.randint(3, 50))
    pieces = ["word", "é", "語", "😀", ",", ";", "|", '"', "'", "\\", " ", "\n", "[", "]", "{"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) + "." for _ in range(rng.randint(1, 20))]
    rows = [(text, rng.choice("ab")) for text in texts]
    records = [{"text": text, "label": label} for text, label in rows]
    dialect = {"delimiter": rng.choice(",;\t"), "lineterminator": rng.choice(["\n", "\r\n"])}
    assert column(save("a.csv", delimited(rows, ("Satz", "Klasse"), **dialect)), "Satz") == texts
    assert column(save("a.json", json.dumps(records, indent=rng.choice([None, 1]))), "text") == texts


@pytest.mark.parametrize(
    "content", ['"text"\t"label"\n"one two"\ta\n"so, then"\tb\n', 'text\tlabel\none two\ta\n"so, then"\tb\n']
)
def test_tsv_quotes_of_r_and_excel_are_not_text(save, content):
    assert labelled(save("a.tsv", content)) == [("one two", "a"), ("so, then", "b")]


def test_blank_row_and_repeated_header_keep_their_places(save):
    assert column(source_of(CASES / "blank_row.csv"), "text") == ["the lamp is lovely", "", "the radio is broken"]
    content = [["text", "label"], ["one", "a"], [], ["Text", "Label"], ["two", "b"], [], []]
    for source in (save("a.csv", delimited(content, None)), save("a.xlsx", workbook(content))):
        assert column(source, "text") == ["one", None, "Text", "two"]
        assert labelled(source) == [("one", "a"), ("two", "b")]
        assert read_examples(source).skipped == read_corpus(source).skipped == {"empty rows": 1, "repeated headers": 1}
    answered = save("b.csv", "text,label,prediction,score\none,a,a,1\ntext,label,b,0.5\n")
    assert labelled(answered) == [("one", "a")]


@pytest.mark.parametrize(
    "first", ["cancel my order,cancel", "Cancel order,Cancel", "请取消我的订单,取消", "hello,last"]
)
def test_no_header_is_refused_by_its_row(save, first):
    content = f"{first}\n" + "".join(f"where is parcel {n},track\n" for n in range(150)) + "bye,last\n"
    with pytest.raises(InputError, match="row 1: .* no header"):
        read_examples(save("a.csv", content))
    assert labelled(save("a.csv", content, column_names=("text", "label")))[0] == tuple(first.split(","))


@pytest.mark.parametrize("header", ["Satz,Klasse", "Customer Feedback,Type", "review text,type", "评论,类别"])
def test_an_unusual_header_is_still_a_header(save, header):
    assert len(labelled(save("a.csv", f"{header}\nit was fine,1\nit was not,0\n"))) == 2


def test_totals_row_is_skipped_or_named(save):
    examples = read_examples(source_of(CASES / "totals_row.csv"))
    assert (len(examples.dataset), examples.skipped) == (30, {"rows of totals": 1})
    stars = "text,label\nfine,5\ndull,1\n"
    with pytest.raises(InputError, match="a.csv, row 4: this last row looks like a row of totals"):
        read_examples(save("a.csv", stars + "Grand Total:,6\n"))
    assert labelled(save("b.csv", stars + "average,3\ntotal,5\n"))[2:] == [("average", "3"), ("total", "5")]
    assert labelled(save("c.csv", "text,label\na,x\nb,y\nSubtotal,2\ntotal,z\n"))[2:] == [("total", "z")]


@pytest.mark.parametrize("name", ["*.arrow", "hash"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-8],
        lambda whole: re.sub(b"line 7|skipped|^[0-9a-f]{6}", bytes(6), whole),
    ],
    ids=["emptied", "cut short", "zeroed"],
)
def test_a_damaged_cache_is_rebuilt(save, tmp_path, name, damage):
    source = save("a.txt", "".join(f"line {n}\n" for n in range(500)))
    expected = documents(source)
    [path] = tmp_path.glob(f"cache/**/*.arrow/{name}")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert documents(source) == expected
    assert path.read_bytes() == whole


def test_a_cache_write_error_names_file_and_cause(save, tmp_path):
    source = save("a.txt", "".join(f"line {n}\n" for n in range(5000)))
    [message] = run_with_a_full_disk(f"read_corpus(Source({source.files}))", 2000).splitlines()
    assert re.match("Cannot write .*arrow: File too large.*HF_DATASETS_CACHE", message)
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(OSError, match="Cannot write .*cache.*HF_DATASETS_CACHE"):
        read_corpus(source)


def test_notes_with_a_picture(save, tmp_path):
    corpus = read_corpus(source_of(CASES / "notes"))
    assert corpus.skipped == {"binary files": 1}
    assert corpus.fingerprint == read_corpus(source_of(CASES / "notes/*.md")).fingerprint
    assert read_corpus(source_of(CASES / "notes/*.md")).skipped == {}
    with pytest.raises(InputError, match="figure.png is a binary file"):
        read_corpus(source_of(CASES / "notes/figure.png"))
    save("texts/a.md", "fine")
    save("texts/paper.pdf", "%PDF-1.4\nplain enough")
    assert documents(source_of(tmp_path / "texts")) == [("fine", 0, False)]
    save("texts/wide", "Привет".encode("utf-16"))
    assert documents(source_of(tmp_path / "texts")) == [("fine", 0, False), ("Привет", 1, False)]
    save("texts/zeroed.txt", bytes(100))
    with pytest.raises(InputError, match="zeroed.txt is a binary file"):
        read_corpus(source_of(tmp_path / "texts"))


@pytest.mark.parametrize("given", ["data", "data/*", "data/**/*.txt", "data/**"])
def test_output_dir_inside_the_data_folder_is_not_data(save, tmp_path, given):
    def texts():
        arguments = PretrainArguments(train_file=[str(tmp_path / given)], output_dir=str(tmp_path / "data/out"))
        return [text for text, *_ in documents(arguments.training_source())]

    save("data/a.txt", "mine")
    save("data/out/.lock", "")
    save("data/out/.partial-0/vocab.txt", "result")
    assert texts() == ["mine"]
    save("data/out/checkpoint-5/vocab.txt", "result")
    save("data/earlier/run.json", '{"format_version": 1}')
    save("data/earlier/checkpoint-5/vocab.txt", "result")
    for name in ("config.json", "model.onnx", "vocab.txt"):
        save(f"data/export/{name}", "result")
    assert texts() == ["mine"]
    assert documents(source_of(tmp_path / "data/earlier/checkpoint-5/*.txt")) == [("result", 0, False)]
    with pytest.raises(InputError, match="--output_dir is the data folder"):
        read_corpus(source_of(tmp_path / "data", output_dir=str(tmp_path / "data")))


def test_predictions_inside_the_input_folder_are_not_read_back(save, tmp_path):
    save("in/a.csv", "text\none\n")
    answers = save("in/answers.csv", "text,prediction,score\none,a,0.5\n")
    with pytest.raises(InputError, match="answers.csv holds earlier predictions"):
        open_table(source_of(tmp_path / "in"))
    assert column(answers, "text") == ["one"]
