import numpy as np
import pytest

from bert_hf.data.splits import hold_out_documents, hold_out_stratified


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
