"""The step of --adapt_epochs: MLM on a task's own training texts, before the model learns their labels."""

import logging

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.convert.loading import load_model, load_tokenizer
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.collators import MaskingCollator
from bert_hf.data.tokenizer import text_backend
from bert_hf.files.reading import Texts
from bert_hf.model import BertHFConfig, BertHFForPreTraining
from bert_hf.runs.fit import fit
from bert_hf.runs.run import Run, Trained
from bert_hf.tasks.configs import tokenizer_to_save
from bert_hf.tasks.pretraining import defaults
from bert_hf.tasks.pretraining.corpus_rows import CorpusRows
from bert_hf.tasks.pretraining.segments import Segments
from bert_hf.training.objectives import MaskedTokenLoss

logger = logging.getLogger(__name__)

_OF_THE_CLASSIFIER_ALONE = {
    "learning_rate", "num_train_epochs", "max_steps", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs",
    "label_smoothing_factor", "load_best_model_at_end", "metric_for_best_model", "greater_is_better",
}  # fmt: skip


def adapt(
    run: Run,
    texts: Texts,
    numbers: np.ndarray,
    tokenizer: PreTrainedTokenizerBase,
    classifier: BertHFConfig,
    minutes: float | None,
) -> Trained:
    """On the rows `numbers` of `texts`, at the `classifier`'s length and depth. `tokenizer` may have new tokens."""
    logger.info("Adapting the encoder to the training texts")
    name, epochs = str(run.base_model), run.arguments.adapt_epochs
    length, layers = classifier.max_seq_length or classifier.max_position_embeddings, classifier.num_hidden_layers
    set_seed(run.seed)
    model = run.processes.in_turn(lambda: load_model(BertHFForPreTraining, name, num_hidden_layers=layers))
    change_vocabulary(model, load_tokenizer(name, run.arguments.trust_remote_code), tokenizer)
    tokenizer = tokenizer_to_save(model.config, tokenizer, model_max_length=model.config.max_position_embeddings)
    rows = run.processes.in_turn(lambda: _rows(texts, numbers, tokenizer, length))
    settings = {
        **defaults.PRETRAINING,
        **{name: value for name, value in run.training.items() if name not in _OF_THE_CLASSIFIER_ALONE},
        "learning_rate": defaults.pretraining_rate(model.config, muon=False, continued=True),
        "num_train_epochs": epochs,
        "global_batch": defaults.pretraining_batch(epochs * rows.lengths.sum(), rows.lengths.mean()),
        "max_minutes": minutes,
    }
    return Trained.by(fit(run, model, rows, MaskingCollator(tokenizer), MaskedTokenLoss(), settings, step="adapted"))


def _rows(texts: Texts, numbers: np.ndarray, tokenizer: PreTrainedTokenizerBase, length: int) -> CorpusRows:
    """Long texts are split and not truncated here. Each text of a pair is a sample of its own."""
    table, fingerprint = texts.dataset.data.table, texts.fingerprint
    columns = [table[name] for name in ("text", "text_pair") if name in table.column_names]
    lines = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
    corpus = pa.table({"text": lines, "document": np.arange(len(lines)), "follows": np.zeros(len(lines), bool)})
    segments = Segments(
        datasets.Dataset(corpus, fingerprint=fingerprint), fingerprint, text_backend(tokenizer), length - 2
    )
    return CorpusRows(segments, np.tile(np.isin(np.arange(len(table)), numbers), len(columns)), tokenizer, length)
