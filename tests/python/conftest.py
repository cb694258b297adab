from pathlib import Path

import datasets
import pytest
from transformers import AutoTokenizer


@pytest.fixture(scope="session")
def tokenizer(encoder):
    return AutoTokenizer.from_pretrained(encoder)


@pytest.fixture(scope="session")
def lines(corpus, tokenizer):
    """Tokenized as a user would, with the texts still beside the ids."""
    texts = datasets.Dataset.from_dict({"text": [line for line in Path(corpus).read_text().splitlines() if line]})
    return texts.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)


@pytest.fixture(scope="session")
def labelled(reviews, tokenizer):
    rows = datasets.Dataset.from_csv(reviews).class_encode_column("label")
    return rows.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True).shuffle(0)
