"""Opening a trained model for `predict` and `evaluate`."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import InferenceArguments
from bert_hf.errors import InputError
from bert_hf.hub.loading import load_model, load_tokenizer


def model_name(arguments: InferenceArguments) -> str:
    if not arguments.model_name_or_path:
        raise InputError("Name the trained model, with --model_name_or_path.")
    return arguments.model_name_or_path


def open_model(model_class: type, arguments: InferenceArguments) -> tuple[Any, PreTrainedTokenizerBase]:
    device = torch.device("cuda" if torch.cuda.is_available() and not arguments.use_cpu else "cpu")
    name = model_name(arguments)
    model: Any = load_model(model_class, name, new_head=False, dtype=getattr(torch, arguments.dtype))
    return model.to(device), load_tokenizer(name)
