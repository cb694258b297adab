"""What follows from the kind of model that a trainer is given: its loss, its longest row, and what it cannot do."""

from collections.abc import Callable
from typing import Any

import numpy as np
from transformers import TrainingArguments

from bert_hf.data.batches import Batches
from bert_hf.data.collators import PackingCollator
from bert_hf.data.rows import Rows, TokenizedRows
from bert_hf.errors import InputError
from bert_hf.model import BertHFConfig, BertHFForMaskedLM, BertHFForTokenClassification
from bert_hf.training.arguments import CHECKPOINTING, FastPathOptions
from bert_hf.training.objectives import Joint, LabelLoss, MaskedTokenLoss, NextSentenceLoss, Objective, TagLoss


def check_model(model: Any, args: TrainingArguments, options: FastPathOptions) -> None:
    if not isinstance(getattr(model, "config", None), BertHFConfig):
        raise InputError(
            f"A {type(model).__name__} cannot read packed batches. Open its checkpoint as one of bert-hf's models, as "
            "in bert_hf.load_model(bert_hf.BertHFForSequenceClassification, name, num_labels=2)."
        )
    if model.config.backbone is not None and (args.torch_compile or options.cuda_graphs or options.muon):
        raise InputError("--torch_compile, --cuda_graphs and --muon are not available for this kind of encoder.")
    checkpointing = getattr(args, CHECKPOINTING)
    if checkpointing and model.config.backbone and not model.encoder.backbone.supports_gradient_checkpointing:
        raise InputError("This encoder does not support --gradient_checkpointing. Lower the batch size instead.")


def rows_for(model: Any, collator: PackingCollator, dataset: Any) -> Rows:
    rows, config = collator.rows_of(dataset), model.config
    if isinstance(rows, TokenizedRows):
        rows = rows.cut_for(config)
    at_once = min(rows.longest, config.window or rows.longest)
    if config.position_embedding_type != "rotary" and at_once > config.max_position_embeddings:
        limit = config.max_position_embeddings
        raise InputError(
            f"A row has {rows.longest} tokens and this model reads {limit}. Tokenize with truncation=True."
        )
    return rows


def objective_for(model: Any, data: Batches, label_smoothing: float, loss_function: Callable | None) -> Objective:
    """The loss that the model's own `forward` would give on these batches."""
    batch = data.batch(np.arange(1))
    if isinstance(model, BertHFForTokenClassification):
        if "target_positions" not in batch or loss_function:
            raise InputError("A tagger needs a label for each token, -100 at special ones, and no compute_loss_func.")
        return TagLoss(label_smoothing)
    if not isinstance(model, BertHFForMaskedLM):
        if "target_positions" in batch:
            raise InputError("A classifier needs one label a row, and these rows are masked. Use a PackingCollator.")
        return LabelLoss(label_smoothing=label_smoothing, function=loss_function)
    if "target_positions" not in batch:
        raise InputError("A masked language model needs masked rows. Use a MaskingCollator.")
    if loss_function:
        raise InputError("The logits of MLM are never held whole, so it takes no compute_loss_func. Pass an objective.")
    if "next_sentence_label" not in batch:
        return MaskedTokenLoss(label_smoothing)
    if getattr(model, "nsp", None) is None:
        raise InputError("This model has no NSP head. Use AutoModelForPreTraining, with next_sentence_head=True.")
    return Joint(MaskedTokenLoss(label_smoothing), NextSentenceLoss(model.config.next_sentence_compares))
