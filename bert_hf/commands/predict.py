"""`bert-hf predict`: a classifier's answers, or a pretrained model's filled masks, for texts or a file of any size."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bert_hf.arguments import PredictArguments
from bert_hf.commands.labelled_data import encoder_for
from bert_hf.commands.mask_filler import MaskFiller
from bert_hf.commands.saved_model import model_name, open_model
from bert_hf.commands.scoring import answers
from bert_hf.data.classification import ClassificationSamples
from bert_hf.data.reading import cell_text, find_text_columns, open_table
from bert_hf.data.writing import write_table
from bert_hf.errors import InputError
from bert_hf.hub.loading import is_classifier, load_config
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.training.device import keeping_freed_memory
from bert_hf.training.inference import Inference

logger = logging.getLogger(__name__)
Columns = dict[str, list[Any]]


class Classifier:
    def __init__(self, arguments: PredictArguments) -> None:
        self.model, tokenizer = open_model(BertHFForSequenceClassification, arguments)
        self.columns: list[str] = self.model.config.text_columns or ["text"]
        self.encode = encoder_for(self.model.config, tokenizer)

    def answer(self, encoded: Any) -> Columns:
        return answers(Inference(self.model).logits(ClassificationSamples(encoded)), self.model.config)


def predict(arguments: PredictArguments) -> list[dict[str, Any]] | None:
    """The rows with their `prediction` and `score`; or None, if they went to `output_file`.

    >>> predict(PredictArguments(model_name_or_path="out", text=["A fine film."]))
    """
    if bool(arguments.text) == bool(arguments.input_file):
        raise InputError("Give either --text or --input_file.")
    if arguments.input_file and not arguments.output_file:
        raise InputError("Say where the predictions should go, with --output_file.")
    named, config = arguments.text_column_names, load_config(model_name(arguments))
    expected = named or config.text_columns or ()
    table = open_table(arguments.source(arguments.input_file), expected) if arguments.input_file else None
    reader = (Classifier if is_classifier(config) else MaskFiller)(arguments)
    count = len(reader.columns)
    if table:
        columns, batches = find_text_columns(table, named, reader.columns, count), table.batches()
    else:
        texts, columns = arguments.text or [], ["text", "text_pair"][:count]
        if len(texts) % count:
            raise InputError("This model reads pairs: give --text an even number of texts.")
        batches = iter([{column: texts[offset::count] for offset, column in enumerate(columns)}])

    answered = _answered(reader, batches, columns)
    if arguments.output_file:
        inputs = [model_name(arguments), *([arguments.input_file] if arguments.input_file else [])]
        rows = write_table(arguments.output_file, answered, inputs)
        logger.info("Wrote %d rows to %s", rows, arguments.output_file)
        return None
    return [dict(zip(batch, row, strict=True)) for batch in answered for row in zip(*batch.values(), strict=True)]


def _answered(reader: Classifier | MaskFiller, batches: Iterator[Columns], columns: list[str]) -> Iterable[Columns]:
    """Each batch with its answers. A row with no text keeps its place, and gets none."""

    def next_encoded() -> tuple[Columns, list[int], Any] | None:
        if (batch := next(batches, None)) is None:
            return None
        texts = [list(map(cell_text, batch[column])) for column in columns]
        rows = [row for row, parts in enumerate(zip(*texts, strict=True)) if all(parts)]
        return batch, rows, reader.encode([[column[row] for row in rows] for column in texts]) if rows else None

    # The next batch is read and tokenized while the model works on this one.
    with ThreadPoolExecutor(1) as ahead, keeping_freed_memory(reader.model.device):
        waiting = ahead.submit(next_encoded)
        while ready := waiting.result():
            waiting = ahead.submit(next_encoded)
            batch, rows, encoded = ready
            found = reader.answer(encoded) if rows else {"prediction": [], "score": []}
            taken = {name.casefold() for name in batch}
            for name, values in found.items():
                while name in taken:  # the input's own column of that name stays as it is
                    name = f"new_{name}"
                by_row = dict(zip(rows, values, strict=True))
                batch[name] = [by_row.get(row) for row in range(len(batch[columns[0]]))]
            yield batch
