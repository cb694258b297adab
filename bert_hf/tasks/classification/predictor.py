"""A classifier at work: answering, and being scored."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import EvaluateArguments
from bert_hf.convert.configs import complete_config, has_stock_class
from bert_hf.convert.padded import OnnxModel, PaddedModel
from bert_hf.data.coverage import Coverage, sample_of_texts
from bert_hf.data.rows import TokenizedRows
from bert_hf.devices import keeping_freed_memory
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, find_text_columns, has_label_column, open_table, read_examples
from bert_hf.inference.predictor import AnswerOptions, Columns, Predictor, report_folder
from bert_hf.inference.scores import prefixed
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks.classification.decisions import answers, probabilities, problem_type_of
from bert_hf.tasks.classification.labels import REGRESSION, LabelColumn, Labels, are_withheld, withheld_labels_error
from bert_hf.tasks.classification.rows import ClassifierTokenizer, OneText, Split
from bert_hf.training.evaluation import predict_features, predict_logits

logger = logging.getLogger(__name__)
REPORT_FILES = ["mistakes.csv", "per_class.csv", "confused_pairs.csv", "coverage.csv", "confusion_matrix.png"]


class Classifier(Predictor):
    model_class = BertHFForSequenceClassification

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        config = model.config
        complete_config(config, tokenizer)
        config.problem_type = problem_type_of(config)
        self.may_read_pairs = config.text_columns is None
        self.to_rows = ClassifierTokenizer(tokenizer, config)

    def with_vectors(self, kind: str) -> Predictor:
        if kind == "features" and isinstance(self.model, PaddedModel):
            raise InputError("This model gives answers alone. For features, load the model that it came from.")
        if kind == "probabilities" and self.model.config.problem_type == REGRESSION:
            raise InputError("A regression has no probabilities. Use `predict`.")
        return self

    def tokenize(self, columns: Sequence[list[str]]) -> TokenizedRows | OneText:
        # Sorting and padding a batch take a millisecond or two, which is as long as a small graph takes for one text.
        if isinstance(self.model, OnnxModel) and len(columns[0]) == 1:
            return self.to_rows.one_text(columns)
        return self.to_rows.texts(columns)

    def answer(self, tokenized: Any, options: AnswerOptions) -> Columns:
        if options.vectors == "features":
            return {"prediction": list(predict_features(self.runner, tokenized, self.tokenizer))}
        if options.vectors:
            return {"prediction": list(probabilities(self._logits(tokenized), self.model.config.problem_type))}
        if self.model.config.problem_type == REGRESSION:
            options.refuse_any("a regression")
        return answers(self._logits(tokenized), self.model.config, options.top_k, options.threshold)

    def _logits(self, rows: TokenizedRows | OneText) -> np.ndarray:
        if isinstance(rows, OneText):
            return self.model.run(rows.inputs)
        if isinstance(self.model, OnnxModel):  # the graph cuts its own input, and makes its own windows
            rows = replace(rows, reader=None)
        return predict_logits(self.runner, rows, self.tokenizer)

    def evaluate(self, source: Source, arguments: EvaluateArguments) -> dict[str, float]:
        """The baseline here always answers the test data's own commonest label."""
        from bert_hf.tasks.classification.reports import Scored  # its libraries take a second to import

        writing = report_folder(arguments.output_dir, REPORT_FILES, source)
        split = self._read(source, arguments)
        config, rows = self.model.config, self.to_rows.split(split)
        self.say_if_cut(rows.cut)
        with keeping_freed_memory(self.model.device):
            scored = Scored(config, split, self._logits(rows), config.threshold)
        with writing as folder:
            scored.explain(folder)
        skipped = {f"skipped {reason}": count for reason, count in split.examples.skipped.items()}
        coverage = Coverage.measure(self.tokenizer, sample_of_texts(split.examples.dataset, split.rows)).report()
        return prefixed("test", scored.metrics(split.labels) | {"texts_cut": rows.cut}) | skipped | coverage

    def _read(self, source: Source, arguments: EvaluateArguments) -> Split:
        """The columns that the model was trained on are taken, if the data has them and the user names no others."""
        config, named = self.model.config, arguments.text_column_names
        table = open_table(source, named or self.columns)
        columns = find_text_columns(table, named, self.columns, self.column_count(named))
        trained_on = config.label_column if has_label_column(table, config.label_column) else None
        examples = read_examples(source, columns, arguments.label_column_name or trained_on)
        labels = Labels(config.problem_type, config.label_names, config.keep_labels_apart)
        if are_withheld(examples, labels):
            raise withheld_labels_error(source)
        written = (spelling for cell in LabelColumn.of(examples).counts for spelling in cell)
        if has_stock_class(config) and labels.problem_type != REGRESSION and labels.are_numbered_in(written):
            logger.info("The labels are read as class numbers, from 0: %s", ", ".join(labels.names[:30]))
            labels.names = list(map(str, range(config.num_labels)))
        own = labels.with_new_ones(examples)
        names = [*config.label_names, *own.names[config.num_labels :]]
        return Split(examples, own.encode(examples), np.arange(len(examples.dataset)), names)
