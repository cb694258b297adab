"""Trained models that are not ours, behind the calls that a predictor makes on ours. They read padded batches."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.utils import cached_file

from bert_hf.convert.configs import EXPORT_MARK, has_stock_class, head_of, input_names, read_config
from bert_hf.convert.loading import load_config, load_model, quiet_transformers, reading_weights, require_none
from bert_hf.errors import InputError, first_line
from bert_hf.model import BertHFConfig


def open_model(model_class: type, name: str, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    """A trained model as `model_class` if our encoder can express it, or else as a `PaddedModel`."""
    saved, config = read_config(name), load_config(name)
    if saved.get("model_type") == BertHFConfig.model_type and EXPORT_MARK.items() <= saved.items():
        if not head_of(config):
            raise InputError(f"{name} is an encoder's ONNX export, which gives states and no answers. Use its source.")
        if dtype != torch.float32:
            raise InputError("An ONNX export runs in the precision that it was written in. Leave out --dtype.")
        return OnnxModel(config, onnx_session(cached_file(name, "model.onnx")))
    dtype = dtype if dtype.is_floating_point else torch.float32  # int8 layers are made from the exact ones
    if config.backbone is not None and has_stock_class(config):
        return StockModel(config, _load_stock(name, config, dtype).to(device))
    return load_model(model_class, name, new_head=False, dtype=dtype).to(device)  # type: ignore[var-annotated]


def _load_stock(name: str, config: BertHFConfig, dtype: torch.dtype) -> Any:
    assert config.backbone is not None
    labels = {"id2label": config.id2label, "label2id": config.label2id}
    with reading_weights(name), quiet_transformers():
        model, report = getattr(transformers, f"AutoModel{head_of(config)}").from_pretrained(
            name,
            config=transformers.AutoConfig.for_model(**config.backbone, **labels),
            trust_remote_code=False,
            use_kernels=False,
            dtype=dtype,
            output_loading_info=True,
        )
    require_none(name, "lacks", report["missing_keys"])
    return model


def require_onnx(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise InputError(
            f"ONNX needs more packages: pip install {' '.join(missing)}. If pip finds no onnxruntime for your Python, "
            "install bert-hf with its `onnx` extra on Python 3.14, which opens the same models."
        )


def onnx_session(path: Any) -> Any:
    require_onnx("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # by itself it would ignore OMP_NUM_THREADS
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise InputError(f"Cannot read {path}. Copy or export it again. ({first_line(error)})") from error


class PaddedModel(nn.Module):
    """`inner` is the stock model, or the ONNX Runtime session."""

    reads_packed = False

    def __init__(self, config: BertHFConfig, inner: Any) -> None:
        super().__init__()
        self.config, self.inner = config, inner

    @property
    def device(self) -> torch.device:
        return getattr(self.inner, "device", torch.device("cpu"))

    def classify_packed(self, batch: Mapping[str, Tensor]) -> Tensor:
        given = {"token_type_ids": torch.zeros_like(batch["input_ids"]), **batch}
        return self({name: given[name] for name in input_names(self.config)})

    def tag_packed(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.classify_packed(batch).flatten(0, 1)[batch["target_positions"]]


class StockModel(PaddedModel):
    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.inner(**inputs, return_dict=True).logits


class OnnxModel(PaddedModel):
    def __init__(self, config: BertHFConfig, inner: Any) -> None:
        super().__init__(config, inner)
        self.input_names = input_names(config)

    def run(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.inner.run(None, {name: inputs[name] for name in self.input_names})[0]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return torch.from_numpy(self.run({name: values.numpy() for name, values in inputs.items()}))
