"""Writes a classifier, a tagger or an encoder as one ONNX graph that takes any batch size and length."""

import io
import logging
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from bert_hf.convert.configs import EXPORT_MARK, head_of, input_names
from bert_hf.convert.exporting import check, copy_card, takes_any_length, write_json, write_tokenizer
from bert_hf.convert.int8 import robust_layers
from bert_hf.convert.loading import load_tokenizer, load_trained
from bert_hf.convert.padded import OnnxModel, onnx_session, require_onnx
from bert_hf.errors import InputError, first_line
from bert_hf.hub.card import usage
from bert_hf.model import BertHFForMaskedLM


class _FirstOutput(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        return self.model(input_ids, attention_mask, token_type_ids)[0]


def export_onnx(name: str, folder: Path, in_int8: bool = False) -> tuple[str, float]:
    """Returns what was written, and the largest difference from the source's outputs before any quantising."""
    require_onnx("onnx", "onnxruntime", "onnxscript")
    model, tokenizer = load_trained(name, also_stock=True), load_tokenizer(name)
    model = model.encoder if isinstance(model, BertHFForMaskedLM) else model
    output = "logits" if head_of(model.config) else "last_hidden_state"
    _trace(model, output).save(folder / "model.onnx")  # weights past the format's 2 GB go to model.onnx.data

    # Kept for its labels. With an auto_map, AutoTokenizer would offer to run code that is not there.
    config = {key: value for key, value in model.config.to_diff_dict().items() if key != "auto_map"}
    write_json(folder / "config.json", config | EXPORT_MARK)
    write_tokenizer(tokenizer, model.config, folder)
    copy_card(name, folder, _usage(model, output), keeps_scores=False)

    exported = OnnxModel(model.config, onnx_session(folder / "model.onnx"))
    difference = check(model, tokenizer, folder, lambda batch: [exported(batch)])
    if not in_int8:
        return f"ONNX ({output})", difference
    layers = robust_layers(model, tokenizer, _Int8Linear)
    for layer_name, layer in layers.items():
        model.set_submodule(layer_name, layer)
    (folder / "model.onnx.data").unlink(missing_ok=True)
    _trace(model, output).save(folder / "model.onnx")
    return f"ONNX ({output}, with {len(layers)} linear layers in int8)", difference


class _Int8Linear(nn.Module):
    """As `Int8Linear`. ONNX Runtime's own quantiser gives a whole batch one scale, so its texts affect each other."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, self.bias = layer.weight.detach(), layer.bias
        # Seven bits, since the file may be served on a CPU where eight would overflow.
        steps = weight.abs().amax(1).clamp(min=1e-12) / 63
        self.weight = nn.Buffer((weight.T / steps).round().to(torch.int8).contiguous())
        self.input_step, self.zero = nn.Buffer(torch.tensor(1 / 127)), nn.Buffer(torch.tensor(128, dtype=torch.uint8))
        self.steps = nn.Buffer(steps * self.input_step)

    def forward(self, states: Tensor) -> Tensor:
        largest = states.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        states = states / largest  # from -1 to 1
        if torch.onnx.is_in_onnx_export():
            node, shape = torch.onnx.ops.symbolic, (*states.shape[:-1], len(self.steps))
            rounded = node(
                "QuantizeLinear", (states, self.input_step, self.zero), dtype=torch.uint8, shape=states.shape
            )
            product = node("MatMulInteger", (rounded, self.weight, self.zero), dtype=torch.int32, shape=shape).float()
        else:
            product = (states / self.input_step).round() @ self.weight.float()
        product = product * self.steps * largest
        return product if self.bias is None else product + self.bias


def _trace(model: PreTrainedModel, output: str) -> Any:
    names = input_names(model.config)
    window = model.config.max_seq_length if model.config.whole_words else model.config.window
    width = 2 * window if window else 7  # a size of 1, as of one window, would be fixed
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
    if takes_any_length(model.config):
        remark, options = " It takes texts of any length: do not truncate them.", ""
    return usage(
        f"An ONNX graph that returns `{output}`.{remark}",
        "import onnxruntime\nfrom transformers import AutoTokenizer\nfrom transformers.utils import cached_file",
        "tokenizer = AutoTokenizer.from_pretrained(name)\n"
        'session = onnxruntime.InferenceSession(cached_file(name, "model.onnx"))\n'
        f'inputs = tokenizer({texts}, padding=True{options}, return_tensors="np")\n'
        f'print(session.run(["{output}"], dict(inputs))[0])',
    )
