"""Reading tagged words, their schemes, and the way from words to tokens and back."""

import itertools
import json
import random

import datasets
import numpy as np
import pandas as pd
import pytest
from seqeval.metrics import classification_report

from bert_hf.arguments import InspectArguments
from bert_hf.commands.inspect import inspect
from bert_hf.data.ragged import IGNORED
from bert_hf.errors import InputError
from bert_hf.files.reading import InMemory, Source, read_tagged
from bert_hf.tasks.tagging.sentences import Sentences, word_answers
from bert_hf.tasks.tagging.tags import Tags, as_bio, entities, written_tags
from bert_hf.tasks.tagging.words import WordTokenizer, as_text, find_words
from tests.hub.models import tokenizer
from tests.support import read_csv

WORDS = [["#", "Ada", "Obi", "'s", "#café"], ['"', "Kano", "1"]]
TAGS = [["O", "B-PER", "I-PER", "O", "O"], ["O", "B-LOC", "O"]]


def conll(line, before="", gap="\n\n"):
    pairs = (enumerate(zip(*row, strict=True), 1) for row in zip(WORDS, TAGS, strict=True))
    return gap.join(before + "\n".join(line.format(n=n, word=w, tag=t) for n, (w, t) in row) for row in pairs)


FILES = {
    "tabs.conll": conll("{word}\t{tag}") + "\n",
    "tabs.tsv": conll("{word}\t{tag}\t", gap="\n\t\n"),
    "spaces.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN  I-NP {tag}", gap="\n\n\n"),
    "windows.conll": "\ufeff" + conll("{word}\t{tag}").replace("\n", "\r\n"),
    "comments.conll": conll("{word} _ _ {tag}", "# id 17\tdomain=en\n"),
    "numbered.iob2": conll("{n}\t{word}\t{tag}\t-\t-", "# text = #\n"),
    "ud.conllu": conll("{n}\t{word}\t_\t{tag}" + "\t_" * 6, "# a remark\n1-2\tdel" + "\t_" * 8 + "\n"),
    "rows.jsonl": "\n".join(
        json.dumps({"tokens": words, "pos_tags": words, "ner_tags": tags})
        for words, tags in zip(WORDS, TAGS, strict=True)
    ),
    "pandas.csv": pd.DataFrame({"words": WORDS, "bio": TAGS}).to_csv(index=False),
    "pandas.tsv": pd.DataFrame({"words": WORDS, "bio": TAGS}).to_csv(index=False, sep="\t"),
}


def read(tmp_path, name, text, *columns):
    (tmp_path / name).write_bytes(text.encode())
    return read_tagged(Source((str(tmp_path / name),)), *columns or (None, None))


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_words_and_tags(tmp_path, name):
    found = read(tmp_path, name, FILES[name]).dataset
    assert (found["words"][:], found["tags"][:]) == (WORDS, TAGS)


@pytest.mark.parametrize("name", ["tabs.conll", "rows.jsonl"])
def test_inspect_shows_the_tags(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    found = inspect(InspectArguments(train_file=[tmp_path / name]))
    assert (found["rows"], found["tag_counts"]["O"], found["first_rows"][1]) == (2, 5, '"/O Kano/B-LOC 1/O')


def test_columns_are_chosen_by_number_or_name(tmp_path):
    assert read(tmp_path, "a.txt", FILES["spaces.txt"], None, "2").dataset["tags"][1] == ["NN"] * 3
    assert read(tmp_path, "a.conllu", FILES["ud.conllu"], ["lemma"], "UPOS").dataset["words"][1] == ["_"] * 3


def test_numbered_tags_need_their_names(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    columns = {"tokens": WORDS, "ner_tags": [list(map(names.index, tags)) for tags in TAGS]}
    plain = datasets.Dataset.from_dict(columns)
    declared = plain.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    plain, declared = (read_tagged(Source(in_memory=InMemory(data)), None, None) for data in (plain, declared))
    assert written_tags(declared, None) == written_tags(plain, names) == TAGS
    with pytest.raises(InputError, match="row 2: the tags are numbers, and 3 has no name.*--tag_names"):
        written_tags(plain, names[:3])


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.conll", "a\tO\nb\n", "line 2: there are 1 column"),
        ("a.txt", "just\nwords\n", "line 1: there is no tag"),
        ("a.conll", "\n\n", "no rows"),
        ("a.jsonl", '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a", "b"], "tags": ["O"]}', "row 2.*2 word.*1 tag"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O", null]}', "row 1: word 2 has no tag"),
        ("a.csv", "text,label\na fine film,good\n", "a list of words"),
        ("a.conll", "a\tB-PER\n\nb\tO\nc\tPER\n", "row 3: the tag 'PER' is neither"),
        ("a.conll", "a\tO\nb\tO\n", "every word has the tag 'O'"),
    ],
)
def test_a_fault_is_named(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        texts = read(tmp_path, name, text)
        Tags.fit(texts, written_tags(texts, None)).checked(texts, written_tags(texts, None))


@pytest.mark.parametrize("tags", ["I-A I-A B-A O I-B", "B-A E-A S-A O S-B", "B-A L-A U-A O U-B", "B_A I_A B_A O B_B"])
def test_every_scheme_becomes_bio(tags):
    assert as_bio(tags.split()) == ["B-A", "I-A", "B-A", "O", "B-B"]


def test_parts_of_speech_are_plain_tags():
    assert not Tags(["-LRB-", "E", "L", "N", "O", "S"]).mark_entities and Tags(["B", "I", "O"]).mark_entities


@pytest.mark.parametrize("roles", ["BI", "BIES"])
def test_scores_are_seqevals(tmp_path, roles):
    rng, names = random.Random(0), ["O", "O", *(f"{role}-{kind}" for role in roles for kind in ("A", "b-c"))]
    true = [rng.choices(names, k=rng.randint(1, 9)) for _ in range(300)]
    given = [[rng.choice([tag, tag, tag, rng.choice(names)]) for tag in tags] for tags in true]
    texts = read(tmp_path, "a.conll", "\n\n".join("\n".join(f"w {tag}" for tag in tags) for tags in true))
    sentences, columns = Sentences(texts, np.arange(300), true, Tags(names)), ["precision", "recall", "f1", "support"]
    theirs = {kind: list(row.values()) for kind, row in classification_report(true, given, output_dict=True).items()}
    assert [sentences.score(given)[name] for name in columns[:3]] == pytest.approx(theirs["micro avg"][:3])
    sentences.explain(given, tmp_path)
    ours = {row["label"]: [float(row[name]) for name in columns] for row in read_csv(tmp_path / "per_class.csv")}
    assert ours == {kind: pytest.approx(theirs[kind], abs=1e-4) for kind in ("A", "b-c")}
    assert all(entities(as_bio(tags)) == entities(tags) for tags in true)


@pytest.mark.parametrize("length", [8, 11, 40, 512])
def test_each_token_is_answered_once_and_each_word_gets_its_tag_back(length):
    rng, tags = random.Random(length), Tags(["O", "B-A", "I-A"])
    texts = [rng.choices(["a", "film", "perché", ",", "it's", "7"], k=rng.randint(1, 60)) for _ in range(40)]
    true = [as_bio(rng.choices(tags.names, k=len(words))) for words in texts]
    words = WordTokenizer(tokenizer(), length)(*zip(*map(as_text, texts), strict=True))
    windows = words.with_targets(words.tags_of_tokens(tags.numbers(true), tags.within_a_word()))
    samples = windows.take(np.arange(len(windows)))
    expected = [token for text in texts for token in tokenizer().encode(" ".join(text), add_special_tokens=False)]
    assert windows.longest <= length and samples.input_ids[samples.targets != IGNORED].tolist() == expected
    assert word_answers(np.eye(3)[samples.targets[samples.targets != IGNORED]], words, tags)[0] == true


def test_an_erased_word_has_an_answer():
    texts = [["\u200b", "a", "\u200b", "b", "\u200b", "c", "\u200b"], ["\u200b"], ["d"]]
    words = WordTokenizer(tokenizer(), 16)(*zip(*map(as_text, texts), strict=True))
    logits = np.eye(3)[[1, 2, 1, 1, 1]]  # a, b, c, the second text's stand-in, d
    given, _ = word_answers(logits, words, Tags(["O", "B-A", "I-A"]))
    assert given == [["O", "B-A", "I-A", "I-A", "O", "B-A", "O"], ["O"], ["B-A"]]
    assert word_answers(logits, words, Tags(["x", "y", "z"]))[0][1:] == [["y"], ["y"]]


def test_raw_text_is_split_as_bert_splits_it():
    text = " Dr. O'Neil—perche\u0301 £5 映画\tहिन्दी."
    expected = ["Dr", ".", "O", "'", "Neil", "—", "perche\u0301", "£5", "映", "画", "हिन्दी", "."]
    assert [text[start:end] for start, end in find_words(text)] == expected


def test_strict_tags_are_the_best_of_all_sequences_in_which_each_entity_starts_with_a_b():
    names, rng = ["O", "B-X", "I-X", "B-Y", "I-Y"], np.random.default_rng(0)
    counts = rng.integers(1, 5, 40)
    scores = rng.normal(size=(counts.sum(), len(names)))
    expected = []
    for text in np.split(scores, counts.cumsum()[:-1]):
        paths = [list(path) for path in itertools.product(range(len(names)), repeat=len(text))]
        valid = [path for path in paths if as_bio(tags := [names[tag] for tag in path]) == tags]
        expected += max(valid, key=lambda path: text[range(len(text)), path].sum())
    assert Tags(names, strict_bio=True).likeliest(scores, counts).tolist() == expected
    assert Tags(names).likeliest(scores, counts).tolist() == scores.argmax(1).tolist() != expected
