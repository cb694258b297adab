"""The encoder and its heads. These files travel with each checkpoint: they import torch, transformers and siblings."""

import transformers

from .configuration_bert_hf import AUTO_CLASSES, BertHFConfig
from .modeling_bert_hf import (
    BertHFForMaskedLM,
    BertHFForPreTraining,
    BertHFForSequenceClassification,
    BertHFForTokenClassification,
    BertHFModel,
)

transformers.AutoConfig.register(BertHFConfig.model_type, BertHFConfig, exist_ok=True)
for _auto_class, _model_class in AUTO_CLASSES.items():
    getattr(transformers, _auto_class).register(BertHFConfig, globals()[_model_class], exist_ok=True)
