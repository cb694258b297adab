"""Which task a saved model belongs to."""

import copy

import torch

from bert_hf.arguments import InferenceArguments
from bert_hf.convert.configs import OF_TEXTS, OF_TOKENS, head_of
from bert_hf.convert.loading import load_config, load_tokenizer
from bert_hf.convert.padded import open_model
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.errors import InputError
from bert_hf.inference.predictor import Predictor
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.tasks.classification.predictor import Classifier
from bert_hf.tasks.pretraining.predictor import MaskFiller
from bert_hf.tasks.tagging.predictor import Tagger

# A checkpoint with neither head, such as a Hub encoder, is taken to fill masks.
_BY_HEAD: dict[str | None, type[Predictor]] = {OF_TEXTS: Classifier, OF_TOKENS: Tagger, None: MaskFiller}


def open_predictor(arguments: InferenceArguments) -> Predictor:
    if not (name := arguments.model_name_or_path):
        raise InputError("Name the trained model, with --model_name_or_path.")
    kind, is_int8 = _BY_HEAD[head_of(load_config(name))], arguments.dtype == "int8"
    device = "cuda" if torch.cuda.is_available() and not arguments.use_cpu and not is_int8 else "cpu"
    model = open_model(kind.model_class, name, getattr(torch, arguments.dtype), device)
    predictor = kind(model, load_tokenizer(name))
    if is_int8:
        predictor.use_int8()
    return predictor


def giving_vectors(predictor: Predictor, kind: str) -> Predictor:
    """What answers with those `AnswerOptions.vectors`. An encoder's features are those that a new head would read."""
    if not isinstance(predictor, MaskFiller) or kind != "features":
        return predictor.with_vectors(kind)
    config = copy.deepcopy(predictor.model.config)
    config.update({"pooling": "last4_mean", "max_seq_length": config.max_position_embeddings, "text_columns": ["text"]})
    config.update(tokenizer_fields(predictor.tokenizer))
    with torch.device("meta"):  # its head is never run
        model = BertHFForSequenceClassification(config)
    model.encoder = predictor.model.encoder
    return Classifier(model.eval(), predictor.tokenizer)
