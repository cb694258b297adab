"""`bert-hf export`: write a trained model as a stock transformers class, or as ONNX."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from bert_hf.arguments import ExportArguments, InferenceArguments
from bert_hf.convert.configs import head_of
from bert_hf.convert.exporting import staged
from bert_hf.convert.int8 import SAMPLE
from bert_hf.convert.loading import load_config
from bert_hf.convert.onnx import export_onnx
from bert_hf.convert.stock import export_stock
from bert_hf.errors import InputError
from bert_hf.inference.predictor import AnswerOptions, changes
from bert_hf.tasks.registry import open_predictor


def export(arguments: ExportArguments) -> None:
    name = str(arguments.model_name_or_path)
    if not arguments.model_name_or_path or not arguments.output_dir:
        raise InputError("Name the trained model with --model_name_or_path, and the export's folder with --output_dir.")
    if arguments.format not in ("transformers", "onnx"):
        raise InputError(f"--format is transformers or onnx, not {arguments.format}.")
    if arguments.quantize and arguments.format != "onnx":
        raise InputError("--quantize needs --format onnx.")
    compares = bool(arguments.quantize or arguments.input_file)
    if compares and not head_of(load_config(name)):
        raise InputError("--quantize and --input_file compare answers, so they need a classifier or a tagger.")
    with staged(Path(arguments.output_dir), arguments.overwrite) as folder:
        expected = _answers(name, arguments) if compares else []  # first, since the file may be faulty
        if arguments.format == "onnx":
            written, difference = export_onnx(name, folder, in_int8=bool(arguments.quantize))
        else:
            written, difference = export_stock(name, folder)
        found = _answers(str(folder), arguments) if compares else []
    exact = "Before it was quantised, its outputs were" if arguments.quantize else "Its outputs are"
    print(f"Wrote {written} to {arguments.output_dir}. {exact} within {difference:.1e} of the source's.")
    if compares:
        texts = "your texts" if arguments.input_file else "built-in English sentences (--input_file gives your own)"
        print(f"On {texts}, {changes(expected, found)}.")


def _answers(model: str, arguments: ExportArguments) -> list:
    """For the first batch of rows, which has up to a thousand."""
    predictor, options = open_predictor(InferenceArguments(model_name_or_path=model, use_cpu=True)), AnswerOptions()
    answered: Iterator
    if arguments.input_file:
        answered = predictor.answer_table(arguments.source(arguments.input_file), arguments.text_column_names, options)
    else:
        lines = list(filter(None, SAMPLE.read_text("utf-8").splitlines()))[:200]
        answered = predictor.answer_texts(zip(*(lines, lines[::-1])[: len(predictor.columns)], strict=True), options)
    with closing(answered):  # type: ignore[type-var]
        return next(answered)[1]["prediction"]
