"""The one reader behind pretraining, classification, tagging, evaluation, prediction and `inspect`."""

from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.columns import find_text_columns, has_label_column
from bert_hf.files.reading.corpus import Corpus, read_corpus
from bert_hf.files.reading.examples import Examples, read_examples
from bert_hf.files.reading.in_memory import InMemory
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.streaming import stream_corpus
from bert_hf.files.reading.tables import Table, open_table
from bert_hf.files.reading.tagged import TaggedTexts, read_tagged
from bert_hf.files.reading.texts import read_texts

__all__ = [
    "Corpus",
    "Examples",
    "InMemory",
    "Source",
    "Table",
    "TaggedTexts",
    "cell_text",
    "find_text_columns",
    "has_label_column",
    "open_table",
    "read_corpus",
    "read_examples",
    "read_tagged",
    "read_texts",
    "stream_corpus",
]
