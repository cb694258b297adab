"""Going on from a trained model: its classes are kept, and the rows that it has learned are not scored."""

import random
import shutil

import numpy as np
import pytest

import bert_hf
from bert_hf.hub.push import model_files
from tests.support import FILLER, assert_same_weights

TOPICS = ["wonderful", "splendid", "dreadful", "tiresome", "music", "actor", "ending"]
OLD, NEW = TOPICS[:6], TOPICS[6]
PLAIN = [word for word in FILLER if word not in TOPICS]


def rows(names, count, seed, as_lists=False):
    rng = random.Random(seed)
    return [
        {"text": " ".join(rng.sample([*rng.choices(PLAIN, k=5), name, name], 7)), "label": [name] if as_lists else name}
        for name in names * count
    ]


def accuracy(model, names, as_lists=False):
    test = rows(names, 30, "test", as_lists)
    found = model.predict([row["text"] for row in test])
    return np.mean([answer["prediction"] == row["label"] for answer, row in zip(found, test, strict=True)])


@pytest.fixture(scope="module")
def start(tmp_path_factory, encoder):
    """A folder with a classifier of each kind, named by whether its labels are lists."""
    folder = tmp_path_factory.mktemp("start")
    for as_lists in (False, True):
        bert_hf.classify(rows(OLD, 50, 0, as_lists), model_name_or_path=encoder, output_dir=folder / str(as_lists))
    return folder


@pytest.mark.parametrize("as_lists", [False, True])
@pytest.mark.parametrize("names", [OLD[:2], OLD[:1], [NEW], [OLD[0], NEW]])
def test_classes_that_the_file_lacks_are_kept_and_new_ones_added(tmp_path, start, names, as_lists, caplog):
    earlier = start / str(as_lists)
    model = bert_hf.classify(rows(names, 20, 1, as_lists), model_name_or_path=earlier, output_dir=tmp_path)
    before = accuracy(bert_hf.load(earlier), OLD, as_lists)
    assert before > 0.85 and accuracy(model, OLD, as_lists) >= before - 0.03 and accuracy(model, names, as_lists) > 0.8
    assert "were not scored" in (tmp_path / "README.md").read_text()


def test_a_model_that_remembers_nothing_keeps_its_classes_too_and_its_scores_are_marked(tmp_path, start):
    earlier = shutil.copytree(start / "False", tmp_path / "earlier", ignore=shutil.ignore_patterns("memory.npz"))
    model = bert_hf.classify(rows(OLD[:2], 20, 1), model_name_or_path=earlier, output_dir=tmp_path / "out")
    assert accuracy(model, OLD) >= accuracy(bert_hf.load(earlier), OLD) - 0.03
    assert model.metrics["may_have_seen_the_scored_rows"]


def test_updates_follow_one_another_and_resume(tmp_path, start, at_batch):
    bert_hf.classify(rows([NEW], 20, 1), model_name_or_path=start / "False", output_dir=tmp_path / "first")

    def update(name):
        return bert_hf.classify(rows(OLD[:2], 20, 2), model_name_or_path=tmp_path / "first", output_dir=tmp_path / name)

    assert accuracy(update("whole"), TOPICS[2:]) > 0.85
    at_batch(2)
    with pytest.raises(bert_hf.RunStopped):
        update("stopped")
    update("stopped")
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


def test_the_memory_has_no_text_and_is_not_pushed(start):
    with np.load(start / "False" / "memory.npz") as memory:
        assert {name: values.dtype.kind for name, values in memory.items()} == {
            "seen": "u",
            "features": "f",
            "labels": "b",
        }
    assert "memory.npz" not in [path.name for path in model_files(start / "False")]


@pytest.mark.parametrize("flag", ["model_name_or_path", "teacher"])
def test_rows_that_an_earlier_model_learned_are_not_scored(tmp_path, start, encoder, flag):
    old, new = rows(OLD, 50, 0), rows(OLD, 5, 3)
    flags = {"model_name_or_path": encoder, flag: start / "False", "max_steps": 2, "seed": 7}
    found = bert_hf.classify(old, test_file=old + new, output_dir=tmp_path, **flags).metrics
    unseen = bert_hf.load(start / "False").metrics["eval_samples"]
    assert found["test_samples"] == unseen + len(new) and found.get("eval_samples", 0) < unseen / 2
    assert "so those were not scored" in (tmp_path / "README.md").read_text()


def test_a_tagger_is_not_scored_on_what_it_learned_before(tmp_path, encoder, tagged):
    first = bert_hf.tag(tagged, model_name_or_path=encoder, output_dir=tmp_path / "a", max_steps=2).metrics
    flags = {"model_name_or_path": tmp_path / "a", "output_dir": tmp_path / "b", "max_steps": 2}
    assert bert_hf.tag(tagged, test_file=tagged, **flags).metrics["test_samples"] == first["eval_samples"]
