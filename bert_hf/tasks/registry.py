"""The tasks, and which of them a saved model belongs to."""

import torch

from bert_hf.arguments import InferenceArguments
from bert_hf.convert.loading import load_config, load_tokenizer
from bert_hf.convert.padded import open_model
from bert_hf.errors import InputError
from bert_hf.inference.predictor import Predictor
from bert_hf.tasks.base import Task
from bert_hf.tasks.classification.task import Classification
from bert_hf.tasks.pretraining.task import Pretraining
from bert_hf.tasks.tagging.task import Tagging

TASKS: list[type[Task]] = [Pretraining, Classification, Tagging]


def task_of(name: str | None) -> type[Task]:
    """The task whose head a model has. Any other checkpoint, such as a Hub encoder, is taken to fill masks."""
    if not name:
        raise InputError("Name the trained model, with --model_name_or_path.")
    saved_as = load_config(name).architectures or ()
    heads = {
        task: task.model_class.__name__.removeprefix("BertHF") for task in TASKS
    }  # a stock class's name ends alike
    return next((task for task in TASKS for kind in saved_as if kind.endswith(heads[task])), Pretraining)


def open_predictor(arguments: InferenceArguments) -> Predictor:
    name = arguments.model_name_or_path
    kind, is_int8 = task_of(name).predictor_class, arguments.dtype == "int8"
    device = "cuda" if torch.cuda.is_available() and not arguments.use_cpu and not is_int8 else "cpu"
    model = open_model(kind.model_class, str(name), getattr(torch, arguments.dtype), device)
    predictor = kind(model, load_tokenizer(str(name)))
    if is_int8:
        predictor.use_int8()
    return predictor
