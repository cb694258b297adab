"""`bert-hf predict`: a classifier's answers, or a pretrained model's filled masks, for texts or a file of any size."""

import logging
from collections.abc import Iterator
from typing import Any

from bert_hf.arguments import PredictArguments
from bert_hf.errors import InputError
from bert_hf.files.writing import write_table
from bert_hf.inference.predictor import AnswerOptions, Columns, as_rows
from bert_hf.progress import passing_bar
from bert_hf.tasks.registry import open_predictor

logger = logging.getLogger(__name__)


def predict(arguments: PredictArguments) -> list[dict[str, Any]] | None:
    """The rows with their `prediction` and `score`; or None, if they went to `output_file`.

    >>> predict(PredictArguments(model_name_or_path="out", text=["A fine film."]))
    """
    if bool(arguments.text) == bool(arguments.input_file):
        raise InputError("Give either --text or --input_file.")
    if arguments.input_file and not arguments.output_file:
        raise InputError("Say where the predictions should go, with --output_file.")
    inputs, options = [str(arguments.model_name_or_path)], AnswerOptions(arguments.top_k, arguments.threshold)
    if arguments.input_file:
        source = arguments.source(arguments.input_file)
        source.origins()  # a missing file is reported before the model is loaded
        inputs += source.files
        answered = open_predictor(arguments).answer_table(source, arguments.text_column_names, options)
    else:
        predictor, texts = open_predictor(arguments), arguments.text or []
        count = predictor.column_count(arguments.text_column_names)
        if len(texts) % count:
            raise InputError("This model reads pairs: give --text an even number of texts.")
        answered = predictor.answer_texts(zip(*(texts[offset::count] for offset in range(count)), strict=True), options)

    batches = _counted(_side_by_side(batch, answers) for batch, answers in answered)
    if not arguments.output_file:
        return [row for batch in batches for row in as_rows(batch)]
    logger.info("Wrote %d rows to %s", write_table(arguments.output_file, batches, inputs), arguments.output_file)
    return None


def _counted(batches: Iterator[Columns]) -> Iterator[Columns]:
    with passing_bar("Answering", " rows") as bar:
        for batch in batches:
            bar.update(len(next(iter(batch.values()))))
            yield batch


def _side_by_side(batch: Columns, answers: Columns) -> Columns:
    taken = {name.casefold() for name in batch}
    for name, values in answers.items():
        while name in taken:  # the input's own column of that name stays as it is
            name = f"new_{name}"
        batch[name] = values
    return batch
