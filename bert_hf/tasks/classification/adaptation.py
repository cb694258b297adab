"""The --adapt_epochs stage: MLM on the training split's own texts, before the classifier learns from them."""

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.convert.loading import load_model
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.classification import Split
from bert_hf.data.collators import MaskingCollator
from bert_hf.data.corpus_rows import CorpusRows
from bert_hf.data.segments import Segments
from bert_hf.data.tokenizer import text_backend
from bert_hf.model import BertHFForPreTraining
from bert_hf.tasks import defaults
from bert_hf.tasks.base import Context, Plan
from bert_hf.tasks.classification.start import ClassifierStart
from bert_hf.tasks.configs import tokenizer_for_encoder
from bert_hf.training.objectives import MaskedTokenLoss

_OF_THE_CLASSIFIER_ALONE = {
    "learning_rate", "num_train_epochs", "max_steps", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs",
    "label_smoothing_factor", "load_best_model_at_end", "metric_for_best_model", "greater_is_better", "eval_on_start",
}  # fmt: skip


def plan_adaptation(context: Context, start: ClassifierStart, minutes: float | None) -> Plan:
    arguments, in_turn = context.arguments, context.processes.in_turn
    set_seed(context.seed)
    model = in_turn(lambda: load_model(BertHFForPreTraining, arguments.model_name_or_path))
    change_vocabulary(model, start.own_tokenizer, start.extended_tokenizer)
    tokenizer = tokenizer_for_encoder(model.config, start.extended_tokenizer)
    rows = in_turn(lambda: _rows(start.data.training, tokenizer, start.model.config.max_seq_length))
    training = {
        **defaults.PRETRAINING,
        **{name: value for name, value in context.training.items() if name not in _OF_THE_CLASSIFIER_ALONE},
        "learning_rate": defaults.pretraining_rate(model.config, muon=False, continued=True),
        "num_train_epochs": arguments.adapt_epochs,
    }
    return Plan(
        role="adaptation",
        model=model,
        collator=MaskingCollator(tokenizer),
        objective=MaskedTokenLoss(),
        train_rows=rows,
        training=training,
        usual_batch=defaults.pretraining_batch(arguments.adapt_epochs * rows.lengths.sum(), rows.lengths.mean()),
        minutes=minutes,
    )


def _rows(split: Split, tokenizer: PreTrainedTokenizerBase, length: int) -> CorpusRows:
    """Long texts are split and not truncated here. Each text of a pair is a sample of its own."""
    table, fingerprint = split.examples.dataset.data.table, split.examples.fingerprint
    columns = [table[name] for name in ("text", "text_pair") if name in table.column_names]
    texts = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
    corpus = pa.table({"text": texts, "document": np.arange(len(texts)), "follows": np.zeros(len(texts), bool)})
    segments = Segments(
        datasets.Dataset(corpus, fingerprint=fingerprint), fingerprint, text_backend(tokenizer), length - 2
    )
    lines = np.tile(np.isin(np.arange(len(table)), split.rows), len(columns))
    return CorpusRows(segments, lines, tokenizer, length)
