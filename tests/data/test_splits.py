import numpy as np
import pytest

from bert_hf.data.splits import hold_out_documents as hold_out_lines
from bert_hf.data.splits import hold_out_stratified, subset_with_every_class, with_classes_on_both_sides


def hold_out_documents(documents, percentage, seed):
    return hold_out_lines(documents, np.arange(len(documents), dtype=np.uint64), percentage, seed)


def test_documents_are_held_out_whole_and_by_seed():
    documents = np.arange(400).repeat(np.random.default_rng(0).integers(1, 9, 400))
    held = hold_out_documents(documents, 10, seed=1)
    assert not set(documents[held]) & set(documents[~held])
    assert held.mean() == pytest.approx(0.1, abs=0.01)
    assert (held == hold_out_documents(documents, 10, seed=1)).all()
    assert (held != hold_out_documents(documents, 10, seed=2)).any()
    assert not hold_out_documents(documents, 0, seed=1).any()


@pytest.mark.parametrize("sizes", [[60_000, 40_000], [100_000], [1, 99_999]])
def test_huge_documents_give_up_only_their_end(sizes):
    rows = np.flatnonzero(hold_out_documents(np.arange(len(sizes)).repeat(sizes), None, seed=0))
    assert len(rows) == 1000 == rows[-1] - rows[0] + 1


def test_many_small_classes_still_give_their_share():
    assert hold_out_stratified(np.arange(300), np.arange(300) // 5, 10, seed=0).sum() == 30


def test_classes_keep_their_shares_and_copies_stay_together():
    for seed in range(10):
        texts = np.random.default_rng(seed).integers(0, 1500, 2000)
        labels = np.where(texts == texts[0], 2, texts % 10 == 0)
        held = hold_out_stratified(texts, labels, 20, seed)
        assert not set(texts[held]) & set(texts[~held])
        assert [held[labels == label].mean() for label in (0, 1, 2)] == pytest.approx([0.2, 0.2, 0], abs=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_no_held_out_line_is_also_trained_on(seed):
    rng = np.random.default_rng(seed)
    originals = [rng.integers(0, 3000, rng.integers(1, 6)) for _ in range(200)]  # which share a few lines
    corpus = [originals[number] for number in rng.integers(0, 200, 600)]
    lines = np.concatenate(corpus).astype(np.uint64)
    held = hold_out_lines(np.arange(600).repeat(list(map(len, corpus))), lines, 10, seed)
    assert not set(lines[held]) & set(lines[~held]) and 0.05 < held.mean() < 0.13


def test_a_book_given_twice_gives_up_both_its_ends():
    held = hold_out_lines(np.arange(2).repeat(500), np.tile(np.arange(500, dtype=np.uint64), 2), 10, seed=0)
    assert np.flatnonzero(held).tolist() == [*range(450, 500), *range(950, 1000)]


@pytest.mark.parametrize("seed", range(20))
def test_each_class_of_two_texts_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(6).repeat([400, 40, 5, 3, 2, 1]))
    texts = np.arange(len(labels))
    several = np.eye(6, dtype=np.float32)[labels]
    several[rng.random(len(labels)) < 0.5, 0] = 1
    for targets in (labels, several):
        held = with_classes_on_both_sides(hold_out_stratified(texts, targets, None, seed), texts, targets, seed)
        assert set(labels[held]) == {0, 1, 2, 3, 4} and set(labels[~held]) == {0, 1, 2, 3, 4, 5}
        assert held.mean() == pytest.approx(0.1, abs=0.02)
        few = subset_with_every_class(np.flatnonzero(~held), targets, 20, seed)
        assert len(few) == 20 and set(labels[few]) >= {1, 2, 3, 4, 5} and not held[few].any()
