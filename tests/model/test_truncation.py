import random

import numpy as np
import pytest
import torch

from bert_hf.model import BertHFConfig
from bert_hf.model.truncation import is_kept, truncate

CLS, SEP = 2, 3


def shortened(ids, **config):
    mask = torch.tensor([[0] * 3 + [1] * len(ids) + [0] * 2])
    ids = torch.tensor([[0] * 3 + ids + [0] * 2])
    cut = truncate(BertHFConfig(sep_token_id=SEP, **config), {"input_ids": ids, "attention_mask": mask}, None)
    return cut["input_ids"][cut["attention_mask"] > 0].tolist()


@pytest.mark.parametrize(
    ("truncation", "body"),
    [("head", [*range(100, 162)]), ("tail", [*range(238, 300)]), ("head_tail", [*range(100, 116), *range(254, 300)])],
)
def test_what_a_long_text_keeps(truncation, body):
    assert shortened([CLS, *range(100, 300), SEP], max_seq_length=64, truncation=truncation) == [CLS, *body, SEP]


def test_pairs_fill_the_length_and_both_texts_survive():
    rng = random.Random(0)
    for _ in range(300):
        first, second, separators = rng.randint(1, 40), rng.randint(1, 40), rng.randint(1, 2)
        config = {"max_seq_length": rng.randint(8, 60), "pair_separators": separators}
        ids = [CLS, *range(100, 100 + first), *[SEP] * separators, *range(200, 200 + second), SEP]
        kept = shortened(ids, **config)
        assert len(kept) == min(len(ids), config["max_seq_length"])
        assert kept[0] == CLS and kept[-1] == SEP and kept.count(SEP) == separators + 1
        fair = (config["max_seq_length"] - 2 - separators) // 2
        assert sum(100 <= token < 200 for token in kept) >= min(first, fair)
        assert sum(token >= 200 for token in kept) >= min(second, fair)
        length, first_separator = np.array([len(ids)]), np.array([first + 1])
        assert (
            np.array(ids)[is_kept(np.arange(len(ids)), length, first_separator, BertHFConfig(**config))].tolist()
            == kept
        )
