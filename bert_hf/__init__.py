"""From your own text to your own BERT. Importing this package makes its models known to transformers' Auto classes.

Example:
    >>> import bert_hf
    >>> encoder = bert_hf.pretrain("corpus.txt", output_dir="out", max_minutes=10)
    >>> model = bert_hf.classify(frame, model_name_or_path="out", output_dir="classifier")
    >>> model.predict("A fine film.")
"""

import importlib
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import wrapt

from bert_hf.imports import without_collecting

# Each public name, by the module that it comes from when it is first used. `bert-hf --help` never pays for torch.
_PUBLIC = {
    "api": ["TrainedModel", "classify", "load", "pretrain", "suggest", "tag"],
    "convert.loading": ["load_model"],
    "data.collators": ["MaskingCollator", "PackingCollator"],
    "errors": ["InputError", "RunStopped"],
    "estimator": ["TextClassifier"],
    "model": [
        "BertHFConfig",
        "BertHFForMaskedLM",
        "BertHFForPreTraining",
        "BertHFForSequenceClassification",
        "BertHFForTokenClassification",
        "BertHFModel",
    ],
    "training.arguments": ["PackedTrainingArguments"],
    "training.objectives": ["Objective"],
    "training.trainer": ["PackedTrainer"],
}
__all__ = sorted(name for names in _PUBLIC.values() for name in names)

if TYPE_CHECKING:  # for editors and type checkers
    from bert_hf.api import TrainedModel, classify, load, pretrain, suggest, tag
    from bert_hf.convert.loading import load_model
    from bert_hf.data.collators import MaskingCollator, PackingCollator
    from bert_hf.errors import InputError, RunStopped
    from bert_hf.estimator import TextClassifier
    from bert_hf.model import (
        BertHFConfig,
        BertHFForMaskedLM,
        BertHFForPreTraining,
        BertHFForSequenceClassification,
        BertHFForTokenClassification,
        BertHFModel,
    )
    from bert_hf.training.arguments import PackedTrainingArguments
    from bert_hf.training.objectives import Objective
    from bert_hf.training.trainer import PackedTrainer


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            with nullcontext() if f"bert_hf.{module}" in sys.modules else without_collecting():
                return getattr(importlib.import_module(f"bert_hf.{module}"), name)
    raise AttributeError(f"module 'bert_hf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


# Registration waits for transformers' own import, for the same reason.
wrapt.register_post_import_hook(lambda _: importlib.import_module("bert_hf.model"), "transformers")
