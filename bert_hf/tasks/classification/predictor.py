"""A classifier at work: answering, and being scored."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import EvaluateArguments
from bert_hf.data.batches import Batches, layout_for
from bert_hf.data.classification import ClassifierTokenizer, Split
from bert_hf.data.collators import PackingCollator
from bert_hf.data.coverage import Coverage, sample_of_texts
from bert_hf.data.labels import REGRESSION, SINGLE_LABEL, Labels, are_withheld, withheld_labels_error
from bert_hf.data.rows import Rows
from bert_hf.devices import keeping_freed_memory
from bert_hf.files.own_files import OwnFiles
from bert_hf.files.reading import Source, find_text_columns, has_label_column, open_table, read_examples
from bert_hf.files.writing import refuse_overwriting_inputs
from bert_hf.inference.decisions import answers, label_names
from bert_hf.inference.predictor import AnswerOptions, Columns, Predictor
from bert_hf.inference.runner import Runner
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks.configs import tokenizer_fields

REPORT_FILES = ["mistakes.csv", "per_class.csv", "confused_pairs.csv", "coverage.csv", "confusion_matrix.png"]


class Classifier(Predictor):
    model_class = BertHFForSequenceClassification

    def __init__(self, model: BertHFForSequenceClassification, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        config = model.config
        if config.max_seq_length is None:  # trained by the user's own script, where the tokenizer cut long texts
            length = min(tokenizer.model_max_length, config.max_position_embeddings)
            config.update(tokenizer_fields(tokenizer) | {"max_seq_length": length, "truncation": "head"})
        config.problem_type = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)
        self._tokenize = ClassifierTokenizer(tokenizer, config)

    def tokenize(self, columns: Sequence[list[str]]) -> Rows:
        return self._tokenize.texts(columns)

    def answer(self, tokenized: Rows, options: AnswerOptions) -> Columns:
        if self.model.config.problem_type == REGRESSION:
            options.refuse_any("a regression")
        return answers(self._logits(tokenized), self.model.config, options.top_k, options.threshold)

    def _logits(self, rows: Rows) -> np.ndarray:
        return self.by_sample(rows, self.model.classify_packed)

    def read(self, split: Split, function: Callable, dtype: torch.dtype) -> np.ndarray:
        """What `function` gives for the split's packed batches, a row for each text."""
        return self.by_sample(self._tokenize.split(split), function, dtype)

    def by_sample(self, rows: Rows, function: Callable, dtype: torch.dtype = torch.float32) -> np.ndarray:
        data = Batches(rows, PackingCollator(self.tokenizer), layout_for(self.model))
        return Runner(self.model, dtype).by_sample(data, function)

    def evaluate(self, source: Source, arguments: EvaluateArguments) -> dict[str, float]:
        """The baseline here always answers the test data's own commonest label."""
        from bert_hf.inference.reports import Scored  # its libraries take a second to import

        reports = OwnFiles(Path(arguments.output_dir).expanduser()) if arguments.output_dir else None
        if reports:
            refuse_overwriting_inputs([reports.folder / name for name in REPORT_FILES], source.files, reports.folder)
            reports.refuse_to_replace(REPORT_FILES)
        split = self._read(source, arguments)
        with keeping_freed_memory(self.model.device):
            scored = Scored(self.model, split, self._logits(self._tokenize.split(split)))
        with reports.writing(REPORT_FILES[0]) if reports else nullcontext() as folder:
            scored.explain(folder)
        skipped = {f"skipped {reason}": count for reason, count in split.examples.skipped.items()}
        coverage = Coverage.measure(self.tokenizer, sample_of_texts(split.examples.dataset, split.rows)).report()
        return scored.metrics(split.labels, "test_") | {"test_samples": len(split.rows)} | skipped | coverage

    def _read(self, source: Source, arguments: EvaluateArguments) -> Split:
        """The columns that the model was trained on are taken, if the data has them and the user names no others."""
        config, named = self.model.config, arguments.text_column_names
        table = open_table(source, named or self.columns)
        columns = find_text_columns(table, named, self.columns, len(self.columns))
        trained_on = config.label_column if has_label_column(table, config.label_column) else None
        examples = read_examples(source, columns, arguments.label_column_name or trained_on)
        labels = Labels(config.problem_type, label_names(config), config.keep_labels_apart)
        if are_withheld(examples, labels):
            raise withheld_labels_error(source)
        return Split(examples, labels.encode(examples), np.arange(len(examples.dataset)))
