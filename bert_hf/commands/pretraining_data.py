"""From pretraining's flags to its samples. The split comes first, before anything learns from the text."""

import logging
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import PretrainArguments
from bert_hf.data.batches import SampleSource
from bert_hf.data.coverage import Coverage, refuse_unreadable, sample_of_texts
from bert_hf.data.masking import Masker
from bert_hf.data.pretraining import PretrainingSamples, StaticSamples
from bert_hf.data.reading import Corpus, read_corpus
from bert_hf.data.segments import Segments
from bert_hf.data.splits import hold_out_documents, text_ids
from bert_hf.data.tokenizer import pair_separators, text_backend
from bert_hf.errors import InputError
from bert_hf.runs.choices import Choices

logger = logging.getLogger(__name__)

# Whatever the run's own seed and masking, so that runs compare.
_EVALUATION_SEED, _EVALUATION_PROBABILITY = 0, 0.15


class Texts:
    """The training and validation corpora, which may be one. `split` gives each side a mask of its rows."""

    def __init__(self, arguments: PretrainArguments) -> None:
        column, *others = arguments.text_column_names or (None,)
        if others:
            raise InputError("Pretraining reads one column: give one name to --text_column_names.")
        self.source, validation = arguments.training_source(), arguments.held_out_source("validation")
        self.training = read_corpus(self.source, column)
        self.validation = self.training if validation is None else read_corpus(validation, column)
        self.size = self.training.dataset.data.column("text").nbytes
        self.report: dict[str, float] = {}

    def split(self, percentage: float | None, seed: int, choices: Choices) -> None:
        count = len(self.training.dataset)
        if self.validation is self.training:
            held = choices.keep_rows("held-out lines", count, lambda: self._hold_out(percentage, seed, choices))
            self.validation_lines = np.isin(np.arange(count), held)
            self.training_lines = ~self.validation_lines
        else:
            self.validation_lines = np.ones(len(self.validation.dataset), bool)
            self.training_lines = np.ones(count, bool)
            copies = np.isin(_line_ids(self.validation), _line_ids(self.training))
            self.report["validation_texts_also_in_train"] = int(copies.sum())
        self.sample = sample_of_texts(self.training.dataset, np.flatnonzero(self.training_lines))

    def _hold_out(self, percentage: float | None, seed: int, choices: Choices) -> np.ndarray:
        documents = self.training.dataset.data.column("document").to_numpy()
        # Format 1 took no two lines for copies.
        ids = np.arange(len(documents), dtype=np.uint64) if choices.splits_as_format_1 else _line_ids(self.training)
        return np.flatnonzero(hold_out_documents(documents, ids, percentage, seed))


def _line_ids(corpus: Corpus) -> np.ndarray:
    return text_ids(corpus.dataset, corpus.fingerprint)


class PretrainingData:
    def __init__(
        self, arguments: PretrainArguments, texts: Texts, tokenizer: PreTrainedTokenizerBase, length: int, seed: int
    ) -> None:
        self.has_pairs = arguments.objective == "mlm+nsp"
        self.probability = arguments.mlm_probability or 0.15
        follows = texts.training.dataset.data.column("follows").to_numpy()
        if self.has_pairs and not follows[texts.training_lines].any():
            raise InputError(
                f"NSP needs documents of two lines or more, and each training document of {texts.source} is one "
                "line. Put a sentence on each line and a blank line between documents, or pass --objective mlm."
            )
        coverage = Coverage.measure(tokenizer, texts.sample)
        refuse_unreadable(coverage, "Train the default tokenizer, which reads any text, or raise --vocab_size.")
        separators = pair_separators(tokenizer) if self.has_pairs else 0
        room, whole_words = length - 2 - separators, bool(arguments.whole_word_mask)
        # With NSP, any two segments must fit together.
        longest = room if not self.has_pairs else None if arguments.long_pairs == "truncate" else room // 2

        def segments_of(corpus: Corpus) -> Segments:
            joined = None
            if arguments.join_lines and not self.has_pairs:
                side = texts.training_lines if corpus is texts.training else texts.validation_lines
                joined = corpus.dataset.data.column("follows").to_numpy() & (side == np.roll(side, 1))
            return Segments(corpus.dataset, corpus.fingerprint, text_backend(tokenizer), longest, whole_words, joined)

        segments = segments_of(texts.training)
        masker = Masker(tokenizer, self.probability, whole_words)
        self.drawn = PretrainingSamples(
            segments, texts.training_lines, tokenizer, masker, length, seed, separators, arguments.max_train_samples
        )
        if not len(self.drawn):
            raise InputError(f"The tokenizer finds nothing to train on in {texts.source}. Check the text.")
        self.training: SampleSource = StaticSamples(self.drawn) if arguments.masking == "static" else self.drawn
        self.validation = PretrainingSamples(
            segments if texts.validation is texts.training else segments_of(texts.validation),
            texts.validation_lines,
            tokenizer,
            Masker(tokenizer, _EVALUATION_PROBABILITY, whole_words=False),
            length,
            _EVALUATION_SEED,
            separators,
            arguments.max_eval_samples,
        )
        if texts.validation is not texts.training and not len(self.validation):
            raise InputError("The validation data gives no sample. For NSP, its documents too need two lines or more.")
        self.report = {
            "lines": len(follows),
            **({"pairs": int(follows.sum())} if self.has_pairs else {}),
            **{f"skipped {reason}": count for reason, count in texts.training.skipped.items()},
            "train_samples": len(self.training),
            "eval_samples": len(self.validation),
            **texts.report,
            **self.drawn.token_report(),
            **coverage.report(),
        }

    @cached_property
    def frequency_losses(self) -> np.ndarray:
        return self.drawn.frequency_losses()
