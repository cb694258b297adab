"""The tasks, and which of them a saved model belongs to."""

from typing import Any

import torch

from bert_hf.arguments import InferenceArguments
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.errors import InputError
from bert_hf.inference.predictor import Predictor
from bert_hf.tasks.base import Task
from bert_hf.tasks.classification.task import Classification
from bert_hf.tasks.pretraining.task import Pretraining

TASKS: list[type[Task]] = [Pretraining, Classification]


def task_of(name: str | None) -> type[Task]:
    """The task that trained a model. Any other checkpoint, such as a Hub encoder, is taken to fill masks."""
    if not name:
        raise InputError("Name the trained model, with --model_name_or_path.")
    saved_as = load_config(name).architectures or ()
    return next((task for task in TASKS if task.model_class.__name__ in saved_as), Pretraining)


def open_predictor(arguments: InferenceArguments) -> Predictor:
    name = arguments.model_name_or_path
    kind, dtype = task_of(name).predictor_class, getattr(torch, arguments.dtype)
    device = "cuda" if torch.cuda.is_available() and not arguments.use_cpu else "cpu"
    model: Any = load_model(kind.model_class, str(name), new_head=False, dtype=dtype)
    return kind(model.to(device), load_tokenizer(str(name)))
