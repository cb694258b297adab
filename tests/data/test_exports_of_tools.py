"""Tags and labels as other programs write them give what a clean file gives, or a message that names the cause."""

import json

import pandas as pd
import pytest

import bert_hf
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, read_corpus, read_examples
from bert_hf.files.reading.cells import cell_list
from bert_hf.runs.identity import Choices
from bert_hf.tasks.tagging.tags import Tags, written_tags
from tests.data.test_tagged import read
from tests.support import read_csv

WORDS = [["Ada", "Ngozi", "Obi", "left", "for", "Kano", ",", "too"], ['"', "Müller", "met", "them", "in", "2"]]
TAGS = [["B-PER", "I-PER", "I-PER", "O", "O", "B-LOC", "O", "O"], ["O", "B-PER", "O", "O", "O", "O"]]


def lines(form, spell=str, quote=str, header="", gap="\n\n"):
    count = iter(range(1, 99))
    return header + gap.join(
        "\n".join(
            form.format(s=s, n=n, running=next(count), w=quote(word), t=spell(tag), first=f"Sentence: {s}" * (n == 0))
            for n, (word, tag) in enumerate(zip(*row, strict=True))
        )
        for s, row in enumerate(zip(WORDS, TAGS, strict=True))
    )


def quoted(word):
    return '"' + word.replace('"', '""') + '"' if word in '",' else word


def records(**columns):
    return "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))


FILES = {
    "from_zero.conll": lines("{n}\t{w}\t{t}"),
    "running.conll": lines("{running}\t{w}\t{t}"),
    "sentence_numbers.conll": lines("{s}\t{n}\t{w}\t{t}"),
    "ids.conll": lines("doc{s} {w} {t}"),
    "tag_first.bio": lines("{t}\t{w}"),
    "tag_between.conll": lines("{w} {t} {n} _"),
    "io.tsv": lines("{w}\t{t}", lambda tag: tag.split("-")[-1]),
    "suffix.conll": lines("{w} {t}", lambda tag: "-".join(tag.split("-")[::-1])),
    "lower.conll": lines("{w} {t}", str.lower),
    "mixed_case.conll": lines("{w} {t}").replace("Ngozi I-PER", "Ngozi I-per").replace("ller B-PER", "ller B-Per"),
    "underscore.conll": lines("{w} {t}", lambda tag: tag.replace("-", "_")),
    "bmes.conll": lines("{w} {t}").replace("zi I-", "zi M-").replace("bi I-", "bi E-").replace("no B-", "no S-"),
    "spreadsheet.tsv": lines("{w}\t{t}", quote=quoted),
    "all_quoted.tsv": lines('"{w}"\t"{t}"', quote=lambda word: word.replace('"', '""')),
    "empty_row.csv": lines("{s},{w},{t}", quote=quoted, header="sentence,word,tag\n").replace("\n0,Obi", "\n,,\n0,Obi"),
    "headed.tsv": lines("{w}\t{t}", quote=quoted, header="token\ttag\n"),
    "word_rows.csv": lines("{s},{w},{t}", quote=quoted, header="sentence_id,words,labels\n", gap="\n"),
    "first_rows.csv": lines("{first},{w},NN,{t}", quote=quoted, header="Sentence #,Word,POS,Tag\n", gap="\n"),
    "objects.jsonl": records(tokens=[[{"text": word, "id": 0} for word in row] for row in WORDS], tags=TAGS),
    "verdicts.jsonl": records(tokens=[*WORDS, ["a"]], tags=[*TAGS, ["B-X"]], answer=["accept", "accept", "reject"]),
    "json_cells.csv": pd.DataFrame({"tokens": map(json.dumps, WORDS), "tags": map(json.dumps, TAGS)}).to_csv(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_and_spelling_gives_the_same_entities(tmp_path, name):
    texts = read(tmp_path, name, FILES[name])
    tags = Tags.fit(texts, written_tags(texts, None))
    assert (texts.dataset["words"][:], tags.checked(texts, written_tags(texts, None))) == (WORDS, TAGS)
    assert tags.names == ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def test_words_with_their_tags_attached_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: this is word/tag"):
        read(tmp_path, "a.txt", "Ada/B-PER left/O now/O\nMusa/B-PER left/O too/O\n")


def test_sentence_numbers_are_not_taken_for_missing_tags(tmp_path):
    with pytest.raises(InputError, match="no column of tags"):
        read(tmp_path, "a.csv", lines("{s},{w}", quote=quoted, header="sentence_id,words\n"))


@pytest.mark.parametrize("number", [int, float])
def test_minus_100_is_a_word_that_is_neither_learned_nor_scored(tmp_path, encoder, number, at_batch):
    rows = [(["splendid", "yes", "film", str(n)], list(map(number, [1, -100, 0, 0]))) for n in range(20)]
    seen, options = at_batch(0), {"tag_names": ["O", "B-A"], "max_steps": 30, "learning_rate": 3e-3}
    model = bert_hf.tag(rows, model_name_or_path=encoder, output_dir=tmp_path, **options)
    assert model.model.config.label_names == ["O", "B-A", "I-A"] and model.metrics["eval_accuracy"] == 1
    given, learned = (
        set(model.tokenizer.decode(seen[0]["input_ids"].flatten()[places]).split())
        for places in (slice(None), seen[0]["target_positions"][seen[0]["labels"][0] != -100])
    )
    assert "yes" in given - learned and "film" in learned


@pytest.mark.parametrize("marker", ["-DOCSTART- O\n\n", ""])
def test_a_taggers_held_out_sentences_come_from_other_documents(tmp_path, encoder, marker):
    documents = [marker + "".join(f"name{d} B-A\nsaid O\n{n} O\n\n" for n in range(10)) for d in range(40)]
    (tmp_path / "a.conll").write_text("".join(documents))
    found = bert_hf.tag(tmp_path / "a.conll", model_name_or_path=encoder, output_dir=tmp_path / "out", max_steps=1)
    choices = Choices(json.loads((tmp_path / "out" / "run.json").read_bytes())["choices"])
    trained, held = (set(choices.keep_rows(f"{split}_rows", 400, None) // 10) for split in ("train", "eval"))
    assert found.metrics["eval_samples"] == 40 and len(held) == 4 and held.isdisjoint(trained)


@pytest.mark.parametrize("write", [json.dumps, repr, lambda items: f"[{' '.join(map(repr, items))}]"])
def test_a_list_in_a_cell_keeps_its_items(write):
    items = ["colère", "'\"", "a\\b", "😀", "x/y", "\u200b", "it's"]
    assert cell_list(write(items)) == items and cell_list("[1.10, 2]") == ["1.10", "2"] and cell_list("[sic]") is None


def test_rejected_answers_are_left_out_and_counted(tmp_path):
    verdicts = ["accept", "reject", "ignore", "accept"]
    (tmp_path / "a.jsonl").write_text(records(text=list("abcd"), label=list("xyxy"), answer=verdicts))
    found = read_examples(Source((str(tmp_path / "a.jsonl"),)))
    assert (found.dataset["text"][:], found.skipped) == (["a", "d"], {"rejected or ignored rows": 2})
    assert len(read_examples(Source((str(tmp_path / "a.jsonl"),)), ["text"], "answer").dataset) == 4


@pytest.mark.parametrize("name", ["a.conll", "a.txt"])
def test_a_tagged_file_is_a_corpus_of_its_sentences(tmp_path, name):
    (tmp_path / name).write_text(lines("{w} {t}"), "utf-8")
    assert read_corpus(Source((str(tmp_path / name),))).dataset["text"][:] == list(map(" ".join, WORDS))


@pytest.mark.parametrize("label", [str, lambda name: [name]])
def test_a_test_label_that_training_lacks_counts_as_wrong(tmp_path, encoder, label, caplog):
    train, test = (
        [(f"{name} {name} {n}", label(name)) for n in range(20) for name in names]
        for names in (["music", "actor"], ["music", "actor", "story", "scene"])
    )
    model = bert_hf.classify(train, test_file=test, model_name_or_path=encoder, output_dir=tmp_path)
    assert model.metrics["test_accuracy"] == model.evaluate(test)["test_accuracy"] == 0.5
    assert {row["label"]: row["recall"] for row in read_csv(tmp_path / "per_class.csv")}["story"] == "0.0"
    assert "lacks the test labels ['scene', 'story']" in caplog.text and model.model.config.num_labels == 2
