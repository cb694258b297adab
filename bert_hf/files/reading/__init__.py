"""The one reader behind pretraining, classification, tagging, evaluation, prediction and `inspect`."""

from bert_hf.files.reading.cells import cell_text
from bert_hf.files.reading.columns import find_text_columns, has_label_column
from bert_hf.files.reading.corpus import Corpus, read_corpus, stream_corpus
from bert_hf.files.reading.examples import Examples, Texts, read_examples, read_texts
from bert_hf.files.reading.source import Source
from bert_hf.files.reading.tables import Table, open_table
from bert_hf.files.reading.tagged import read_tagged
from bert_hf.files.reading.typed_tables import InMemory
