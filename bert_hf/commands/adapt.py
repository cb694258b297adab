"""The --adapt_epochs stage: MLM on the training split's own texts, before the classifier learns from them."""

import logging

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.commands.configs import tokenizer_for
from bert_hf.commands.labelled_data import Split
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.masking import Masker
from bert_hf.data.pretraining import PretrainingSamples
from bert_hf.data.segments import Segments
from bert_hf.data.tokenizer import text_backend
from bert_hf.hub.loading import load_model
from bert_hf.model import BertHFConfig, BertHFForPreTraining
from bert_hf.runs.folder import ADAPTED
from bert_hf.runs.run import Run
from bert_hf.runs.stage import Stage
from bert_hf.training import defaults
from bert_hf.training.losses import PretrainingLoss

logger = logging.getLogger(__name__)

_PROBABILITY = 0.15
_OF_THE_CLASSIFIER_ALONE = {
    "learning_rate", "num_train_epochs", "max_steps", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs",
    "label_smoothing_factor", "load_best_model_at_end", "metric_for_best_model", "greater_is_better",
    "eval_on_start",
}  # fmt: skip


class Adaptation:
    def __init__(
        self,
        run: Run,
        split: Split,
        config: BertHFConfig,
        own_tokenizer: PreTrainedTokenizerBase,
        tokenizer: PreTrainedTokenizerBase,
        length: int,
        epochs: float,
        minutes: float | None,
    ) -> None:
        self.run, self.folder = run, run.path / ADAPTED
        name = str(run.arguments.model_name_or_path)
        set_seed(run.seed)
        self.model = run.processes.in_turn(lambda: load_model(BertHFForPreTraining, name))
        change_vocabulary(self.model, own_tokenizer, tokenizer)
        self.tokenizer = tokenizer = tokenizer_for(self.model.config, tokenizer)
        samples = run.processes.in_turn(lambda: _samples(split, tokenizer, length, run.data_seed))
        training = {
            **defaults.PRETRAINING,
            **{name: value for name, value in run.training.items() if name not in _OF_THE_CLASSIFIER_ALONE},
            "learning_rate": defaults.pretraining_rate(config, muon=False, continued=True),
            "num_train_epochs": epochs,
        }
        batch = defaults.pretraining_batch(epochs * samples.lengths.sum(), samples.lengths.mean())
        self.stage = Stage(run, self.folder, config, samples, training, batch, False, minutes, _PROBABILITY)

    def train(self) -> None:
        """Leaves the adapted encoder in `folder`, unless an earlier start of this run already has."""
        if self.run.start.adapted != self.folder:
            logger.info("Adapting the encoder to the training texts")
            trainer = self.stage.trainer(self.model, self.tokenizer, PretrainingLoss())
            trainer.fit(self.run.start.adapted)
            self.run.processes.on_main(lambda: self.run.folder.finish_adapting(trainer.save_model))
        del self.model


def _samples(split: Split, tokenizer: PreTrainedTokenizerBase, length: int, seed: int) -> PretrainingSamples:
    """Long texts are split and not truncated here. Each text of a pair is a sample of its own."""
    table = split.examples.dataset.data.table
    columns = [table[name] for name in ("text", "text_pair") if name in table.column_names]
    texts = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
    corpus = pa.table({"text": texts, "document": np.arange(len(texts)), "follows": np.zeros(len(texts), bool)})
    fingerprint = split.examples.fingerprint
    segments = Segments(
        datasets.Dataset(corpus, fingerprint=fingerprint), fingerprint, text_backend(tokenizer), length - 2, False
    )
    lines = np.tile(np.isin(np.arange(len(table)), split.rows), len(columns))
    return PretrainingSamples(segments, lines, tokenizer, Masker(tokenizer, _PROBABILITY, False), length, seed)
