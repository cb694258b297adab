"""Tagging as a task."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import EvalPrediction, set_seed

from bert_hf.arguments import TagArguments
from bert_hf.convert.configs import OF_TOKENS, head_of
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.convert.stock import stock_head_fields
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.classification import sample_lengths
from bert_hf.data.collators import PackingCollator
from bert_hf.data.coverage import Coverage, sample_of_texts, with_missing_characters
from bert_hf.data.splits import hold_out_stratified, subset, text_ids
from bert_hf.data.tags import Tags, written_tags
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.data.words import WordTokenizer
from bert_hf.errors import InputError, describe
from bert_hf.files.reading import read_tagged
from bert_hf.hub.card import CardText, tagger_text
from bert_hf.model import BertHFForTokenClassification
from bert_hf.tasks import defaults
from bert_hf.tasks.base import NOTHING_HELD_OUT, Context, Plan, Task
from bert_hf.tasks.configs import checked_length, own_tokenizer, tokenizer_for_tagger
from bert_hf.tasks.tagging.predictor import Tagger
from bert_hf.tasks.tagging.sentences import REPORT_FILES, Sentences
from bert_hf.training.objectives import TagLoss

if TYPE_CHECKING:
    from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)
_SHOWN = {"precision": "precision", "recall": "recall", "f1": "F1", "accuracy": "accuracy"}


class Tagging(Task):
    model_class = BertHFForTokenClassification
    predictor_class = Tagger
    report_files = REPORT_FILES

    def read(self, arguments: TagArguments) -> dict[str, Any]:
        if not arguments.model_name_or_path:
            raise InputError("Name the encoder, such as --model_name_or_path google-bert/bert-base-cased.")
        sources = {"train": arguments.training_source()}
        held_out = {"eval": arguments.held_out_source("validation"), "test": arguments.held_out_source("test")}
        sources |= {key: source for key, source in held_out.items() if source}
        columns = arguments.text_column_names, arguments.label_column_name
        self.texts = {key: read_tagged(source, *columns) for key, source in sources.items()}
        written = {key: written_tags(texts, arguments.tag_names) for key, texts in self.texts.items()}
        self.tags = Tags.fit(self.texts["train"], written["train"])
        self.true = {key: self.tags.checked(texts, written[key]) for key, texts in self.texts.items()}
        return {f"{key} data": texts.fingerprint for key, texts in self.texts.items()}

    def _split(self, context: Context) -> dict[str, tuple[str, np.ndarray]]:
        """For each split, the data that it is from, and its rows there."""
        arguments, seed = context.arguments, context.data_seed
        ids = {key: text_ids(texts.dataset, texts.fingerprint) for key, texts in self.texts.items()}
        held = np.zeros(len(ids["train"]), bool)
        if "eval" not in ids and arguments.validation_split_percentage != 0:
            flags = np.zeros((len(held), len(self.tags.names)))  # each tag is to be on both sides
            rows = np.arange(len(held)).repeat(list(map(len, self.true["train"])))
            flags[rows, self.tags.numbers(self.true["train"])] = 1
            held = hold_out_stratified(ids["train"], flags, arguments.validation_split_percentage, seed)
        pools = {"train": ("train", np.flatnonzero(~held)), "eval": ("train", np.flatnonzero(held))}
        pools |= {key: (key, np.arange(len(ids[key]))) for key in ids if key != "train"}
        most = {"train": arguments.max_train_samples, "eval": arguments.max_eval_samples, "test": None}

        splits = {}
        self.data_report = {}
        for key, (name, pool) in pools.items():
            chosen = subset(pool, most[key], seed)
            rows = context.choices.keep_rows(f"{key} rows", len(ids[name]), chosen.copy)
            if len(rows):
                splits[key], self.data_report[f"{key}_samples"] = (name, rows), len(rows)
            if name != "train":
                self.data_report[f"{key}_texts_also_in_train"] = int(np.isin(ids[name][rows], ids["train"]).sum())
        for key, texts in self.texts.items():
            self.data_report |= {f"skipped {key} {reason}": count for reason, count in texts.skipped.items()}
        return splits

    def plan(self, context: Context) -> list[Plan]:
        arguments, in_turn = context.arguments, context.processes.in_turn
        splits = in_turn(lambda: self._split(context))
        sample = sample_of_texts(self.texts["train"].dataset, splits["train"][1])
        self.model, tokenizer = in_turn(lambda: self._start(context, splits["train"][1], sample))
        config = self.model.config
        # A Hub encoder's table is much of each step, and tuning it moves only the words that training happens to show.
        is_frozen = context.choices.keep("freeze_embeddings", not config.from_scratch)
        self.model.get_input_embeddings().requires_grad_(not is_frozen)
        self.tags = Tags(config.label_names, config.strict_bio)
        self.splits = {
            key: Sentences(self.texts[name], rows, [self.true[name][row] for row in rows], self.tags)
            for key, (name, rows) in splits.items()
        }
        tokenize = WordTokenizer(tokenizer, config.max_seq_length)
        self.rows = {key: sentences.tokenize(tokenize) for key, sentences in self.splits.items()}
        self.data_report |= Coverage.measure(tokenizer, sample).report()
        self.given: dict[str, list[list[str]]] = {}  # the final model's answers, by split

        metrics = ["f1", "precision", "recall", "accuracy"] if self.tags.mark_entities else ["accuracy"]
        batch = defaults.tagging_batch(len(self.rows["train"]))
        training = {
            **defaults.FINE_TUNING,
            "learning_rate": defaults.tagging_rate(config),
            "num_train_epochs": defaults.tagging_epochs(len(self.rows["train"]), batch),
            "metric_for_best_model": metrics[0],
            "eval_strategy": "steps" if "eval_steps" in context.training else "epoch",
            **context.training,
        }
        plan = Plan(
            model=self.model,
            collator=PackingCollator(tokenizer),
            objective=TagLoss(context.training.get("label_smoothing_factor", 0)),
            train_rows=self.rows["train"],
            eval_rows=self.rows.get("eval"),
            compute_metrics=self._compute_metrics,
            metric_names=[*metrics, "loss"],
            training=training,
            usual_batch=batch,
            muon=bool(arguments.muon),
            minutes=arguments.max_minutes,
            conclude=self._conclude,
        )
        return [plan]

    def _start(self, context: Context, rows: np.ndarray, sample: Any) -> tuple[BertHFForTokenClassification, Any]:
        """A tagger that already has all the data's tags keeps its head."""
        if checkpoint := context.checkpoint:
            return load_model(self.model_class, checkpoint, new_head=False), load_tokenizer(checkpoint)
        arguments, name = context.arguments, context.arguments.model_name_or_path
        base, own = load_config(name), own_tokenizer(name, arguments.trust_remote_code)
        tokenizer = with_missing_characters(own, sample)
        lengths = sample_lengths(self.texts["train"].dataset, rows, tokenizer, base.max_position_embeddings)
        length = context.choices.keep("max_seq_length", defaults.classifier_length(lengths, base))
        fields: dict[str, Any] = tokenizer_fields(tokenizer) | {"max_seq_length": checked_length(length, base)}
        fields |= {"classifier_dropout": base.hidden_dropout_prob, "strict_bio": self.tags.mark_entities}
        epochs = defaults.tagging_epochs(len(rows), defaults.tagging_batch(len(rows)))
        if context.training.get("num_train_epochs", epochs) <= 2:  # so short a run needs only the cheaper dropout
            fields["attention_probs_dropout_prob"] = 0.0

        keeps_head = head_of(base) == OF_TOKENS and not base.backbone and set(self.tags.names) <= set(base.label_names)
        if not keeps_head:
            fields["id2label"] = dict(enumerate(self.tags.names))
            fields["label2id"] = {tag: number for number, tag in enumerate(self.tags.names)}
            with suppress(InputError):  # no stock class has this encoder, so there is no head to match
                fields |= stock_head_fields(base, of_tokens=True)
        if head_of(base) == OF_TOKENS:
            logger.info("The head of %s is %s.", name, "kept" if keeps_head else "replaced by one for these tags")
        set_seed(context.seed)
        model = load_model(self.model_class, name, new_head=not keeps_head, **fields)
        if not keeps_head:  # or the first steps would bend the encoder to say how common each tag is
            counts = np.bincount(
                self.tags.numbers([self.true["train"][row] for row in rows]), minlength=model.config.num_labels
            )
            model.classifier.bias.data = torch.from_numpy(np.log((counts + 1) / counts.max())).float()
        change_vocabulary(model, own, tokenizer)
        return model, tokenizer_for_tagger(model.config, tokenizer)

    def _compute_metrics(self, found: EvalPrediction) -> dict[str, float]:
        return self.splits["eval"].score(self.splits["eval"].answers(found.predictions))

    def _conclude(self, trainer: "PackedTrainer", results: dict[str, float]) -> dict[str, float]:
        """The reports are on the test rows if there are any, so only those are answered here."""
        for key in [key for key in ("eval", "test") if key in self.splits]:
            sentences = self.splits[key]
            baseline = sentences.score(sentences.remembered_from(self.splits["train"]))
            results |= {f"{key}_baseline_{name}": value for name, value in baseline.items()}
            if key == "test" or "test" not in self.splits:
                scoring, trainer.compute_metrics = trainer.compute_metrics, None
                self.given[key] = sentences.answers(trainer.predict(self.rows[key]).predictions)
                trainer.compute_metrics = scoring
                results |= {f"{key}_{name}": value for name, value in sentences.score(self.given[key]).items()}
        return results

    def announce(self) -> None:
        reading = {"tags": len(self.tags.names), "max_seq_length": self.model.config.max_seq_length}
        logger.info("Data  %s", describe(self.data_report | reading))
        first = self.splits["train"]
        pairs = (f"{word}/{tag}" for word, tag in zip(first.words[0][:12], first.true[0], strict=False))
        logger.info("It starts  %s", " ".join(pairs))
        if "eval" not in self.splits:
            logger.info(NOTHING_HELD_OUT)

    def write_reports(self, folder: Path) -> None:
        for key, given in self.given.items():
            logger.info("%s", "\n".join(self.splits[key].report_lines(given)))
            self.splits[key].write_reports(given, folder)

    def card_text(self) -> CardText:
        return tagger_text(self.model.config)

    def closing_lines(self, results: dict[str, float]) -> list[str]:
        if (split := _scored_on(results)) is None:
            return []
        metrics = [name for name in _SHOWN if f"{split}_{name}" in results]
        rows = f"On {results[f'{split}_samples']:,} {'test' if split == 'test' else 'held-out'} rows"
        lines = [f"{rows:30}" + "".join(f"{_SHOWN[name]:>10}" for name in metrics)]
        for contender, prefix in (("this model", ""), ("each word's commonest tag", "baseline_")):
            lines.append(
                f"  {contender:28}" + "".join(f"{results[f'{split}_{prefix}{name}']:10.1%}" for name in metrics)
            )
        return lines

    def remarks(self, results: dict[str, float]) -> list[str]:
        split = _scored_on(results)
        metric = "f1" if f"{split}_f1" in results else "accuracy"
        if split is None or results[f"{split}_{metric}"] > results[f"{split}_baseline_{metric}"]:
            return []
        return [
            "This model does no better than remembering each word's commonest tag. Try more epochs, more data, or an "
            "encoder that knows this language or field."
        ]


def _scored_on(results: dict[str, float]) -> str | None:
    return next((split for split in ("test", "eval") if f"{split}_accuracy" in results), None)
