"""Labels that are not in one column: in paths, in fastText's lines, or in a column each."""

import pytest

from bert_hf.errors import InputError
from bert_hf.files.reading import has_label_column, open_table, read_corpus, read_examples
from bert_hf.tasks.classification.labels import MULTI_LABEL, SINGLE_LABEL, Labels
from tests.data import reading_support
from tests.data.reading_support import CASES, column, documents, labelled, source_of

save = reading_support.save


@pytest.fixture
def tree(save, tmp_path):
    """A folder of these files. Each has two lines, unless it is given a content."""

    def write(*names, **contents):
        for name in names:
            save(f"data/{name}", f"first of {name}\nsecond\n")
        for name, content in contents.items():
            save(f"data/{name}.txt", content)
        return source_of(tmp_path / "data")

    return write


@pytest.mark.parametrize("given", ["train", "train/*", "train/*/*.txt"])
def test_folder_a_class(given):
    files = sorted((CASES / "folder_a_class").glob("train/*/*.txt"))
    expected = [(file.read_text().strip(), file.parent.name) for file in files]
    source = source_of(CASES / "folder_a_class" / given)
    assert labelled(source) == labelled(source, ["review"], "sentiment") == expected
    assert column(source, "path") == list(map(str, files))
    assert len(list(open_table(source).batches())) == 1


def test_folder_a_class_as_imdb_is_published(tree, tmp_path):
    reviews = [f"train/{name}/{number}_7.txt" for name in ("neg", "pos", "unsup") for number in (0, 1)]
    whole = tree(*reviews, "train/urls_pos.txt", "train/labeledBow.feat", "test/pos/0_7.txt", "imdb.vocab", "README")
    source = source_of(tmp_path / "data/train")
    assert [label for _, label in labelled(source)] == ["neg", "neg", "pos", "pos"]
    assert read_examples(source).skipped == {"index files of IMDB": 2, "rows with no label": 2}
    assert column(source, "label") == ["neg", "neg", "pos", "pos", None, None]
    assert (len(documents(whole)), read_corpus(whole).skipped) == (14, {"index files of IMDB": 3})
    with pytest.raises(InputError, match="several splits"):
        read_examples(whole)


def test_renaming_a_class_folder_is_not_hidden_by_the_cache(tree, tmp_path):
    assert labelled(tree("a/1.txt", "a/2.txt", "b/1.txt", "b/2.txt"))[-1][1] == "b"
    (tmp_path / "data/b").rename(tmp_path / "data/c")
    assert labelled(source_of(tmp_path / "data"))[-1][1] == "c"


def test_file_a_class():
    files = sorted((CASES / "file_a_class").iterdir())
    expected = [(line, file.suffix[1:]) for file in files for line in file.read_text().splitlines()]
    assert labelled(source_of(CASES / "file_a_class")) == labelled(source_of(*files)) == expected


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["neg.txt", "pos.txt"], ["neg", "pos"]),
        (["train_neg.txt", "train_pos.txt"], ["neg", "pos"]),
        (["test.neg.txt", "test.pos.txt"], ["neg", "pos"]),
        (["bus.txt", "train.txt"], ["bus", "train"]),
        (["card_arrival", "card_linking"], ["card_arrival", "card_linking"]),
    ],
)
def test_file_a_class_names(tree, names, classes):
    assert Labels.fit(read_examples(tree(*names))).names == classes


@pytest.mark.parametrize(
    ("names", "message", "choice", "classes"),
    [
        (["1.txt", "2.txt"], "numbered pieces", "file", ["1", "2"]),
        (["xaa", "xab"], "numbered pieces", "file", ["xaa", "xab"]),
        (["dev.txt", "train.txt"], "several splits", "file", ["dev", "train"]),
        (["dvd/neg.txt", "dvd/pos.txt", "toys/neg.txt", "toys/pos.txt"], "either the folders", "file", ["neg", "pos"]),
        (["neg/a1.txt", "pos/a2.txt"], "either the folders", "folder", ["neg", "pos"]),
        (["dvd/neg/1.txt", "toys/pos/2.txt"], "folders within folders", "folder", ["neg", "pos"]),
    ],
)
def test_an_unclear_layout_is_asked_about(tree, names, message, choice, classes):
    source = tree(*names)
    with pytest.raises(InputError, match=message):
        read_examples(source)
    assert Labels.fit(read_examples(source, None, choice)).names == classes
    assert len(column(source, "text")) == 2 * len(names)


@pytest.mark.parametrize("mark", ["\t", ",", ", "])
def test_tables_in_text_files_are_not_classes(tree, mark):
    source = tree(north=f"Satz{mark}Klasse\nit is fine{mark}1\n", south=f"Satz{mark}Klasse\nit is not{mark}0\n")
    assert labelled(source) == [("it is fine", "1"), ("it is not", "0")]


def test_fasttext():
    source = source_of(CASES / "fasttext.train")
    lines = [
        line.removeprefix("__label__").split(" ", 1) for line in (CASES / "fasttext.train").read_text().splitlines()
    ]
    assert labelled(source) == [(text, label) for label, text in lines]
    assert Labels.fit(read_examples(source)) == Labels(SINGLE_LABEL, ["neg", "pos"])
    assert [text for text, *_ in documents(source)] == column(source, "text") == [text for _, text in lines]


def test_fasttext_with_several_labels(save):
    source = save("a.txt", "__label__b __label__a one, two\n\nthree\t__label__c\nfour\n__label__a five\n")
    assert labelled(source) == [("one, two", "b", "a"), ("three", "c"), ("five", "a")]
    assert Labels.fit(read_examples(source)) == Labels(MULTI_LABEL, ["a", "b", "c"])
    assert column(source, "text") == ["one, two", "", "three", "four", "five"]


def test_column_a_label():
    source = source_of(CASES / "column_a_label.csv")
    examples = read_examples(source)
    labels = Labels.fit(examples)
    assert labels == Labels(MULTI_LABEL, ["broken", "noisy", "lovely"])
    rows = (CASES / "column_a_label.csv").read_text().splitlines()[1:]
    assert labels.encode(examples).tolist() == [list(map(int, row.split(",")[2:])) for row in rows]
    assert has_label_column(open_table(source), examples.label_column)
    assert read_examples(source, examples.text_columns, examples.label_column).fingerprint == examples.fingerprint


def test_column_a_label_with_odd_names_and_rows(save):
    source = save(
        "a.csv", 'id,text,"arts, crafts",spam,fake_id\n0,one,1,0,1.0\n1,two,,,\n1,three,-1,-1,-1\n0,four,0,1,0\n'
    )
    examples = read_examples(source)
    assert labelled(source, None, examples.label_column) == [("one", "arts, crafts", "fake_id"), ("four", "spam")]
    assert examples.skipped == {"rows with no label": 2}
    assert labelled(source, None, "spam,fake_id") == [("one", "fake_id"), ("four", "spam")]
    with pytest.raises(InputError, match="b.csv, row 3: the label column 'b' has an empty cell"):
        read_examples(save("b.csv", "text,a,b\none,0,1\ntwo,1,\n"))
    with pytest.raises(InputError, match="no column 'c'"):
        read_examples(save("c.csv", "text,a,b\none,0,1\n"), None, "a,b,c")


def test_column_a_label_with_totals_or_predictions(save):
    header, *rows = (CASES / "column_a_label.csv").read_text().splitlines()
    expected = labelled(source_of(CASES / "column_a_label.csv"))
    assert labelled(save("a.csv", "\n".join([header, *rows, "Total,,12,9,14"]))) == expected
    assert (
        labelled(save("b.csv", "\n".join([f"{header},prediction,score", *(f"{row},[],[]" for row in rows)])))
        == expected
    )
    with pytest.raises(InputError, match="c.csv, row 42: the label column 'broken' has '12'"):
        read_examples(save("c.csv", "\n".join([header, *rows, ",Total,12,9,14"])))
