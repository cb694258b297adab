"""`bert-hf evaluate`: a saved classifier's results on labelled texts."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np

from bert_hf.arguments import EvaluateArguments
from bert_hf.commands.labelled_data import Split, encoder_for
from bert_hf.commands.saved_model import model_name, open_model
from bert_hf.commands.scoring import REPORT_FILES, Scored, label_names
from bert_hf.data.coverage import Coverage, sample_of_texts
from bert_hf.data.labels import Labels, are_withheld, withheld_labels_error
from bert_hf.data.reading import find_text_columns, has_label_column, open_table, read_examples
from bert_hf.data.writing import refuse_overwriting_inputs
from bert_hf.errors import InputError
from bert_hf.files.own_files import OwnFiles
from bert_hf.hub.loading import load_config
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.training.device import keeping_freed_memory
from bert_hf.training.inference import Inference


def evaluate(arguments: EvaluateArguments) -> dict[str, float]:
    """The `test_*` metrics. The baseline here always answers the test file's own commonest label."""
    if not arguments.test_file:
        raise InputError("Name the labelled texts, with --test_file.")
    source = arguments.split_source(arguments.test_file, "test")
    reports = OwnFiles(Path(arguments.output_dir).expanduser()) if arguments.output_dir else None
    if reports:
        refuse_overwriting_inputs([reports.folder / name for name in REPORT_FILES], arguments.test_file, reports.folder)
        reports.refuse_to_replace(REPORT_FILES)
    config = load_config(model_name(arguments))
    named, trained_on = arguments.text_column_names, config.text_columns or ["text"]
    table = open_table(source, named or trained_on)
    model, tokenizer = open_model(BertHFForSequenceClassification, arguments)
    columns = find_text_columns(table, named, trained_on, len(trained_on))
    has_same_label = has_label_column(table, config.label_column)
    label_column = arguments.label_column_name or (config.label_column if has_same_label else None)
    examples = read_examples(source, columns, label_column)
    labels = Labels(config.problem_type, label_names(config), config.keep_labels_apart)
    if are_withheld(examples, labels):
        raise withheld_labels_error(source)
    targets = labels.encode(examples)
    split = Split(examples, targets, np.arange(len(targets)))

    with keeping_freed_memory(model.device):
        scored = Scored(model, split, Inference(model).logits(split.samples(encoder_for(config, tokenizer))))
    with reports.writing(REPORT_FILES[0]) if reports else nullcontext() as folder:
        scored.explain(folder)
    skipped = {f"skipped {reason}": count for reason, count in examples.skipped.items()}
    coverage = Coverage.measure(tokenizer, sample_of_texts(examples.dataset, split.rows)).report()
    return scored.metrics(targets, "test_") | {"test_samples": len(targets)} | skipped | coverage
