"""Writes a classifier or an encoder as one ONNX graph that takes any batch size and length."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from bert_hf.convert.exporting import EXPORT_MARK, check, copy_card, input_names, write_json, write_tokenizer
from bert_hf.convert.loading import load_tokenizer, load_trained
from bert_hf.errors import InputError, first_line
from bert_hf.hub.card import usage
from bert_hf.model import BertHFForMaskedLM, BertHFForSequenceClassification


class _FirstOutput(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        return self.model(input_ids, attention_mask, token_type_ids)[0]


def export_onnx(name: str, folder: Path) -> tuple[str, float]:
    """Returns what was written, and the largest difference from the source's outputs."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("ONNX export needs the extra packages: pip install 'bert-hf[onnx]'")
    import onnxruntime

    model, tokenizer = load_trained(name), load_tokenizer(name)
    model = model.encoder if isinstance(model, BertHFForMaskedLM) else model
    output = "logits" if isinstance(model, BertHFForSequenceClassification) else "last_hidden_state"
    _trace(model, output).save(folder / "model.onnx")  # weights past the format's 2 GB go to model.onnx.data

    # Kept for its labels. With an auto_map, AutoTokenizer would offer to run code that is not there.
    config = {key: value for key, value in model.config.to_diff_dict().items() if key != "auto_map"}
    write_json(folder / "config.json", config | EXPORT_MARK)
    write_tokenizer(tokenizer, model.config, folder)
    copy_card(name, folder, _usage(model, output))

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def run(batch: Mapping[str, Tensor]) -> list[Tensor]:
        outputs = session.run(None, {key: tensor.numpy() for key, tensor in batch.items()})
        return [torch.from_numpy(array) for array in outputs]

    return f"ONNX ({output})", check(model, tokenizer, folder, run)


def _trace(model: PreTrainedModel, output: str) -> Any:
    names = input_names(model.config)
    width = 2 * model.config.window if model.config.window else 7  # a size of 1, as of one window, would be fixed
    example = tuple(torch.ones(2, width, dtype=torch.long) for _ in names)
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        # The exporter warns about its own internals, and prints the whole graph when it fails.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program: Any = torch.onnx.export(
                _FirstOutput(model).eval(),
                example,
                input_names=names,
                output_names=[output],
                dynamic_shapes=[{0: "batch", 1: "length"} for _ in names],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"This model cannot be written as ONNX ({cause}). Use its folder as it is.") from error
    finally:
        exporter_log.setLevel(level)
    # Each node carries the stack trace that made it, with local paths in it.
    for graph in (program.model.graph, *program.model.functions.values()):
        graph.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()
    return program


def _usage(model: PreTrainedModel, output: str) -> str:
    texts = '["The first text."], ["The second text."]' if len(model.config.text_columns or ()) == 2 else '["A text."]'
    remark, options = "", ", truncation=True"
    if model.config.max_seq_length is not None:
        remark, options = " It cuts long texts itself: do not truncate them.", ""
    return usage(
        f"An ONNX graph that returns `{output}`.{remark}",
        "import onnxruntime\nfrom transformers import AutoTokenizer\nfrom transformers.utils import cached_file",
        "tokenizer = AutoTokenizer.from_pretrained(name)\n"
        'session = onnxruntime.InferenceSession(cached_file(name, "model.onnx"))\n'
        f'inputs = tokenizer({texts}, padding=True{options}, return_tensors="np")\n'
        f'print(session.run(["{output}"], dict(inputs))[0])',
    )
