"""`bert-hf export`: write a trained model as a stock transformers class, or as ONNX."""

from pathlib import Path

from bert_hf.arguments import ExportArguments
from bert_hf.convert.exporting import staged
from bert_hf.convert.onnx import export_onnx
from bert_hf.convert.stock import export_stock
from bert_hf.errors import InputError

_EXPORTERS = {"transformers": export_stock, "onnx": export_onnx}


def export(arguments: ExportArguments) -> None:
    if not arguments.model_name_or_path or not arguments.output_dir:
        raise InputError("Name the trained model with --model_name_or_path, and the export's folder with --output_dir.")
    if arguments.format not in _EXPORTERS:
        raise InputError(f"--format is {' or '.join(_EXPORTERS)}, not {arguments.format}.")
    with staged(Path(arguments.output_dir), arguments.overwrite) as folder:
        written, difference = _EXPORTERS[arguments.format](str(arguments.model_name_or_path), folder)
    print(f"Wrote {written} to {arguments.output_dir}. Its outputs are within {difference:.1e} of the source's.")
