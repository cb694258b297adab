"""`bert-hf evaluate`: a saved classifier's results on labelled texts."""

from pathlib import Path

import numpy as np

from bert_hf.arguments import EvaluateArguments
from bert_hf.commands.labelled_data import Split, encoder_for
from bert_hf.commands.saved_model import model_name, open_model
from bert_hf.commands.scoring import Scored, label_names
from bert_hf.data.labels import Labels
from bert_hf.data.reading import find_text_columns, open_table, read_examples
from bert_hf.data.reading.names import name_key
from bert_hf.errors import InputError
from bert_hf.hub.loading import load_config
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.training.inference import Inference


def evaluate(arguments: EvaluateArguments) -> dict[str, float]:
    """The `test_*` metrics. The baseline here always answers the test file's own commonest label."""
    if not arguments.test_file:
        raise InputError("Name the labelled texts, with --test_file.")
    source = arguments.split_source(arguments.test_file, "test")
    config = load_config(model_name(arguments))
    named, trained_on = arguments.text_column_names, config.text_columns or ["text"]
    table = open_table(source, named or trained_on)
    model, tokenizer = open_model(BertHFForSequenceClassification, arguments)
    columns = find_text_columns(table, named, trained_on, len(trained_on))
    has_same_label = name_key(config.label_column) in map(name_key, table.columns)
    label_column = arguments.label_column_name or (config.label_column if has_same_label else None)
    examples = read_examples(source, columns, label_column)
    targets = Labels(config.problem_type, label_names(config), config.keep_labels_apart).encode(examples)
    split = Split(examples, targets, np.arange(len(targets)))

    scored = Scored(model, split, Inference(model).logits(split.samples(encoder_for(config, tokenizer))))
    scored.explain(Path(arguments.output_dir) if arguments.output_dir else None)
    skipped = {f"skipped {reason}": count for reason, count in examples.skipped.items()}
    return scored.metrics(targets, "test_") | {"test_samples": len(targets)} | skipped
