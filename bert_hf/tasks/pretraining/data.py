"""From pretraining's flags to its samples. The split comes first, before anything learns from the text."""

from dataclasses import replace
from functools import partial

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import PretrainArguments
from bert_hf.convert.loading import load_config
from bert_hf.data.collators import MaskingCollator
from bert_hf.data.coverage import Coverage, refuse_unreadable, sample_of_texts
from bert_hf.data.rows import Rows
from bert_hf.data.splits import hold_out_documents, text_ids
from bert_hf.data.tokenizer import pair_separators, text_backend
from bert_hf.errors import InputError
from bert_hf.files.reading import Corpus, read_corpus, stream_corpus
from bert_hf.model import BertHFConfig
from bert_hf.runs.identity import Choices
from bert_hf.runs.run import Run
from bert_hf.tasks.pretraining import defaults
from bert_hf.tasks.pretraining.corpus_rows import CorpusRows
from bert_hf.tasks.pretraining.segments import Segments

_STREAMED_VALIDATION_CHARACTERS = 2_000_000
_CHARACTERS_A_TOKEN = 6  # prose has four or five; the rest covers a run that is faster than was thought
_STREAM_COUNTS_AS_BYTES = 10**9  # for the choice of the model's size


class Corpora:
    """The training and validation corpora, which may be one. `split` gives each side a mask of its rows."""

    def __init__(self, arguments: PretrainArguments, streamed_characters: int = 0, seed: int = 0) -> None:
        column, *others = arguments.text_column_names or (None,)
        if others:
            raise InputError("Pretraining reads one column: give one name to --text_column_names.")
        self.source = replace(arguments.training_source(), streaming=bool(arguments.streaming))
        if arguments.streaming:
            self.training = stream_corpus(self.source, column, streamed_characters, seed)
        else:
            self.training = read_corpus(self.source, column)
        if arguments.streaming and not arguments.validation_file:  # the data set's own validation split may be huge too
            self.validation = self.training
            if name := arguments.validation_split_name:
                split = self.source.at_split("validation", name)
                self.validation = stream_corpus(split, column, _STREAMED_VALIDATION_CHARACTERS, seed=0)
        else:
            validation = arguments.held_out_source("validation")
            self.validation = self.training if validation is None else read_corpus(validation, column)
        self.size = self.training.dataset.data.column("text").nbytes
        self.fingerprints = {"corpus": self.training.fingerprint, "validation_data": self.validation.fingerprint}
        self.report: dict[str, float] = {}

    def split(self, percentage: float | None, seed: int, choices: Choices) -> None:
        count = len(self.training.dataset)
        if self.validation is self.training:
            held = choices.keep_rows("held_out_lines", count, lambda: self._hold_out(percentage, seed, choices))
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
        ids = (
            np.arange(len(documents), dtype=np.uint64)
            if choices.keep("splits_as_format_1", False)
            else _line_ids(self.training)
        )
        return np.flatnonzero(hold_out_documents(documents, ids, percentage, seed))


def stream_texts(run: Run) -> Corpora:
    """As much of a stream as the run can use, judged before there is a tokenizer or a model."""
    arguments, flags, device = run.arguments, run.training, run.processes.device
    if arguments.model_name_or_path:
        config = load_config(arguments.model_name_or_path)
    else:
        size = arguments.model_size or defaults.model_size(_STREAM_COUNTS_AS_BYTES, device)
        config = BertHFConfig(**defaults.shape(run.choose_for_device("model_size", size), {}))  # type: ignore[arg-type]
    length = defaults.sample_length(arguments, config if arguments.model_name_or_path else None)
    tokens = defaults.tokens_within_limits(run, config, flags)
    if flags.get("max_steps", -1) > 0 and (batch := flags.get("per_device_train_batch_size")):
        batch *= (flags.get("gradient_accumulation_steps") or 1) * run.processes.count
        tokens = flags["max_steps"] * batch * length
    tokens = min(tokens, length * (arguments.max_train_samples or np.inf))
    tokens = defaults.pretraining_tokens(config, device) if np.isinf(tokens) else tokens
    characters = run.choose_for_device("streamed_characters", int(_CHARACTERS_A_TOKEN * tokens))
    texts = run.processes.in_turn(lambda: Corpora(arguments, characters, run.data_seed))
    if run.choices.keep("streamed_text", texts.fingerprints) != texts.fingerprints:
        raise InputError(
            f"{arguments.dataset_name} has changed since this run began, and what was read of it is no longer in "
            "the cache. Start again in another --output_dir, with the last checkpoint as --model_name_or_path."
        )
    return texts


def _line_ids(corpus: Corpus) -> np.ndarray:
    return text_ids(corpus.dataset, corpus.fingerprint)


class PretrainingData:
    """`training` is what the collator reads: `corpus`, or with static masking that corpus masked once."""

    def __init__(
        self, arguments: PretrainArguments, texts: Corpora, tokenizer: PreTrainedTokenizerBase, length: int, seed: int
    ) -> None:
        has_pairs, whole_words = arguments.objective == "mlm+nsp", bool(arguments.whole_word_mask)
        self.collator = MaskingCollator(tokenizer, arguments.mlm_probability or 0.15, whole_words, has_pairs)
        follows = texts.training.dataset.data.column("follows").to_numpy()
        if has_pairs and not follows[texts.training_lines].any():
            raise InputError(
                f"NSP needs documents of two lines or more, and each training document of {texts.source} is one "
                "line. Put a sentence on each line and a blank line between documents, or pass --objective mlm."
            )
        coverage = Coverage.measure(tokenizer, texts.sample)
        refuse_unreadable(coverage, "Train the default tokenizer, which reads any text, or raise --vocab_size.")
        separators = pair_separators(tokenizer) if has_pairs else 0
        longest: int | None = length - 2
        if has_pairs:  # any two segments must fit together, unless the pair is to be cut
            longest = None if arguments.long_pairs == "truncate" else (length - 2 - separators) // 2

        def segments_of(corpus: Corpus, side: np.ndarray) -> Segments:
            joined = None
            if arguments.join_lines and not has_pairs:  # never across the edge of the held-out lines
                joined = corpus.dataset.data.column("follows").to_numpy() & (side == np.roll(side, 1))
            return Segments(corpus.dataset, corpus.fingerprint, text_backend(tokenizer), longest, whole_words, joined)

        segments = segments_of(texts.training, texts.training_lines)
        rows = partial(CorpusRows, tokenizer=tokenizer, max_length=length, separators=separators)
        self.corpus = rows(segments, texts.training_lines, most=arguments.max_train_samples, seed=seed)
        if not len(self.corpus):
            raise InputError(f"The tokenizer finds nothing to train on in {texts.source}. Check the text.")
        self.training: Rows = self.corpus.masked_once(self.collator) if arguments.masking == "static" else self.corpus
        self.frequency_losses = self.corpus.frequency_losses()
        if texts.validation is not texts.training:
            segments = segments_of(texts.validation, texts.validation_lines)
        # Chosen with no regard to the run's seed, so that runs compare.
        self.validation = rows(segments, texts.validation_lines, most=arguments.max_eval_samples, seed=0)
        if texts.validation is not texts.training and not len(self.validation):
            raise InputError("The validation data gives no sample. For NSP, its documents too need two lines or more.")
        self.report = {
            "lines": len(follows),
            **({"pairs": int(follows.sum())} if has_pairs else {}),
            **{f"skipped {reason}": count for reason, count in texts.training.skipped.items()},
            "train_samples": len(self.training),
            "eval_samples": len(self.validation),
            **texts.report,
            **self.corpus.token_report(),
            **coverage.report(),
        }
