"""Texts with character spans, in the forms that labelling tools export."""

import json
import random

import pandas as pd
import pytest

from bert_hf.arguments import InspectArguments
from bert_hf.commands.inspect import inspect
from bert_hf.errors import InputError
from bert_hf.files.reading import InMemory, Source, open_table, read_tagged
from bert_hf.tasks.tagging.tags import entities
from tests.support import SPAN_EXPORTS

ROWS = [
    ("Nothing here.", []),
    (" 😍 Zoe\u0301 Obi paid £48.20\r\nin Kano.", [(3, 11, "PER"), (18, 23, "TOTAL"), (28, 32, "LOC")]),
]
WORDS = [["Nothing", "here", "."], ["😍", "Zoé", "Obi", "paid", "£", "48", ".", "20"], ["in", "Kano", "."]]
TAGS = [["O"] * 3, ["O", "B-PER", "I-PER", "O", "O", "B-TOTAL", "I-TOTAL", "I-TOTAL"], ["O", "B-LOC", "O"]]


def read(tmp_path, name, content, *columns):
    (tmp_path / name).write_bytes(content.encode())
    return read_tagged(Source((str(tmp_path / name),)), *columns or (None, None))


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize("name", SPAN_EXPORTS)
def test_every_export_gives_the_same_words_and_tags(tmp_path, name):
    found = read(tmp_path, name, SPAN_EXPORTS[name](ROWS)).dataset
    assert (found["words"][:], found["tags"][:]) == (WORDS, TAGS)
    assert inspect(InspectArguments(train_file=[str(tmp_path / name)]))["tag_counts"]["B-PER"] == 1


@pytest.mark.parametrize("form", [list, lambda spans: {"entities": spans}])
def test_spans_in_memory(form):
    frame = pd.DataFrame([(text, form(spans)) for text, spans in ROWS], columns=["text", "label"])
    assert read_tagged(Source(in_memory=InMemory(frame)), None, None).dataset["tags"][:] == TAGS


def test_spans_on_words_come_back_as_they_were(tmp_path):
    rng, rows, expected = random.Random(0), [], []
    for _ in range(100):
        words = rng.choices(["Ada", "x2", "été", "東", "-", "£"], k=rng.randint(1, 12))
        cuts = sorted(rng.sample(range(len(words) + 1), 2 * rng.randint(0, (len(words) + 1) // 2)))
        expected.append([(rng.choice("AB"), *pair) for pair in zip(cuts[::2], cuts[1::2], strict=True)])
        starts = [len(" ".join([*words[:count], ""])) for count in range(len(words) + 1)]
        rows.append((" ".join(words), [(starts[a], starts[b] - 1, kind) for kind, a, b in expected[-1]]))
    found = read(tmp_path, "a.jsonl", SPAN_EXPORTS["doccano.jsonl"](rows)).dataset
    assert list(map(entities, found["tags"])) == expected


def test_spans_that_cannot_stay_as_they_are_are_counted_and_named(tmp_path, caplog):
    spans = [[0, 3, "PER"], [0, 8, "ORG"], [9, 11, "SIZE"], [14, 23, "LOC"]]
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        found = read(tmp_path, "a.jsonl", lines({"text": "Ada Bank 10kg New\nDelhi", "label": spans}))
        assert found.dataset["tags"][:] == [["B-ORG", "I-ORG", "B-SIZE", "B-LOC"], ["B-LOC"]]
        for fault, span in (("overlap", "'Ada'"), ("cut a word", "'10'"), ("cross a line", r"'New\nDelhi'")):
            assert any(f"1 span(s) {fault}" in said and f"row 1: {span}" in said for said in caplog.messages)


@pytest.mark.parametrize("span", [{"start": 5, "end": 8, "text": "Ada", "labels": ["PER"]}, [5, 8, "PER"]])
def test_offsets_that_count_an_emoji_twice_are_mended(tmp_path, span):
    found = read(tmp_path, "a.jsonl", lines({"text": "😍😍 Ada is", "label": [span]}))
    assert found.dataset["tags"][0] == ["O", "O", "B-PER", "O"]


@pytest.mark.parametrize(
    "span, cause",
    [
        ([4, 9, "PER"], "not within the text"),
        ([3, 4, "PER"], "covers no word"),
        ([0, 3], "is no span"),
        ([0, 3, None], "is no span"),
        ({"start": 0, "end": 3, "text": "Obi", "label": "PER"}, "should be 'Obi'"),
    ],
)
def test_a_faulty_span_is_refused_with_its_row(tmp_path, span, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        read(tmp_path, "a.jsonl", lines(*({"text": "Ada is", "label": [one]} for one in ([0, 3, "PER"], span))))


def test_tasks_that_were_skipped_or_rejected_teach_nothing(tmp_path):
    tasks = json.loads(SPAN_EXPORTS["label_studio.json"](ROWS))
    tasks += [{"data": {"text": "Ada"}, "annotations": done} for done in ([], [{"was_cancelled": True, "result": []}])]
    found = read(tmp_path, "a.json", json.dumps(tasks))
    assert found.dataset["tags"][:] == TAGS and found.skipped == {"tasks that were not labelled": 2}
    rejected = SPAN_EXPORTS["prodigy.jsonl"](ROWS) + "\n" + lines({"text": "Ada", "spans": [], "answer": "reject"})
    assert read(tmp_path, "a.jsonl", rejected).dataset["tags"][:] == TAGS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_cell_keeps_its_line_ends_only_on_request(tmp_path, end):
    (tmp_path / "a.csv").write_bytes(f'id,text{end}1,"a{end}b"{end}2,c{end}'.encode())
    for keeps, cell in ((True, f"a{end}b"), (False, "a\nb")):
        [batch] = open_table(Source((str(tmp_path / "a.csv"),), keeps_line_ends=keeps)).batches()
        assert batch["text"] == [cell, "c"]


def test_tags_come_before_spans_where_a_data_set_has_both(tmp_path):
    row = {"tokens": ["U.K.", "is"], "labels": ["B-LOC", "O"], "spans": [{"start": 0, "end": 1, "label": "LOC"}]}
    assert read(tmp_path, "a.jsonl", lines(row)).dataset["words"][:] == [["U.K.", "is"]]


def test_an_emoji_gives_a_span_no_room_past_the_end(tmp_path):
    with pytest.raises(InputError, match="not within the text's 6 characters"):
        read(tmp_path, "a.jsonl", lines({"text": "😍😍 Ada", "label": [[3, 7, "PER"]]}))
