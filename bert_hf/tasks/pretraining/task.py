"""Pretraining as a task."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import set_seed

from bert_hf.arguments import PretrainArguments
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.devices import rough_flops
from bert_hf.errors import InputError, describe
from bert_hf.hub.card import MASK_FILLING, CardText
from bert_hf.model import BertHFConfig, BertHFForPreTraining
from bert_hf.tasks import defaults
from bert_hf.tasks.base import NOTHING_HELD_OUT, Context, Plan, Task
from bert_hf.tasks.configs import OVERRIDABLE, overrides, tokenizer_for_encoder
from bert_hf.tasks.pretraining.data import PretrainingData, Texts
from bert_hf.tasks.pretraining.initialization import initialize_from_text
from bert_hf.tasks.pretraining.predictor import MaskFiller
from bert_hf.tasks.pretraining.start import choose_tokenizer, sample_length, starting_model
from bert_hf.tasks.topics import COUNTED_TOKENS, fit_topics
from bert_hf.training.fast.costs import flops_per_token
from bert_hf.training.objectives import BagOfWordsLoss, Joint, MaskedTokenLoss, NextSentenceLoss, TopicLoss, Topics

if TYPE_CHECKING:
    from bert_hf.training.trainer import PackedTrainer

logger = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 6  # prose has four or five; the rest covers a run that is faster than was thought
_STREAM_COUNTS_AS_BYTES = 10**9  # for the choice of the model's size


class Pretraining(Task):
    model_class = BertHFForPreTraining
    predictor_class = MaskFiller
    default_recipe = "modern"

    def check(self, arguments: PretrainArguments) -> None:
        of_a_new_tokenizer = ["tokenizer_type", "vocab_size", "lowercase", "min_frequency", "limit_alphabet"]
        of_a_new_model = [*of_a_new_tokenizer, "model_size", "initialization"]
        if arguments.vocab_size:  # which gives a continued model a new tokenizer
            of_a_new_model = ["model_size", "initialization"]
        settled_by = {"tokenizer_name": of_a_new_tokenizer, "model_name_or_path": of_a_new_model}
        for source, names in settled_by.items():
            for name in names:
                if getattr(arguments, source) and getattr(arguments, name) is not None:
                    raise InputError(f"--{name} is settled by --{source}. Leave one of them out.")
        if arguments.join_lines and arguments.objective == "mlm+nsp":
            raise InputError("NSP pairs the lines of a document, so it cannot join them. Leave out --join_lines.")
        if arguments.streaming and not arguments.dataset_name:
            raise InputError("--streaming reads a Hub data set. Name it with --dataset_name.")

    def read(self, arguments: PretrainArguments) -> dict[str, Any]:
        if arguments.streaming:  # how much is read is one of the run's choices
            contents: dict[str, Any] = {"stream": str(arguments.training_source())}
        else:
            self.texts = Texts(arguments)
            contents = self._fingerprints()
        asked = overrides(arguments.config_overrides)
        if arguments.model_size:
            layers, width, _ = defaults.SIZES[arguments.model_size]
            asked = {"num_hidden_layers": layers, "hidden_size": width} | asked
        return contents | {f"config.{name}": value for name, value in asked.items()}

    def _fingerprints(self) -> dict[str, str]:
        return {"corpus": self.texts.training.fingerprint, "validation data": self.texts.validation.fingerprint}

    def _stream(self, context: Context) -> None:
        """Reads what the run can use, judged before there is a tokenizer or a model."""
        arguments, device = context.arguments, context.processes.device
        if arguments.model_name_or_path:
            config = load_config(arguments.model_name_or_path)
        else:
            size = arguments.model_size or defaults.model_size(_STREAM_COUNTS_AS_BYTES, device)
            config = BertHFConfig(**defaults.shape(context.choose_for_device("model_size", size), {}))  # type: ignore[arg-type]
        length, training = sample_length(arguments, config if arguments.model_name_or_path else None), context.training
        tokens = self._tokens_within_limits(context, config, training)
        if training.get("max_steps", -1) > 0 and (batch := training.get("per_device_train_batch_size")):
            batch *= (training.get("gradient_accumulation_steps") or 1) * context.processes.count
            tokens = training["max_steps"] * batch * length
        tokens = min(tokens, length * (arguments.max_train_samples or np.inf))
        tokens = defaults.pretraining_tokens(config, device) if np.isinf(tokens) else tokens
        characters = context.choose_for_device("streamed characters", int(_CHARACTERS_A_TOKEN * tokens))
        self.texts = context.processes.in_turn(lambda: Texts(arguments, characters, context.data_seed))
        if context.choices.keep("streamed text", self._fingerprints()) != self._fingerprints():
            raise InputError(
                f"{arguments.dataset_name} has changed since this run began, and what was read of it is no longer in "
                "the cache. Start again in another --output_dir, with the last checkpoint as --model_name_or_path."
            )

    def plan(self, context: Context) -> list[Plan]:
        if context.arguments.streaming:
            self._stream(context)
        arguments, in_turn, texts = context.arguments, context.processes.in_turn, self.texts
        in_turn(lambda: texts.split(arguments.validation_split_percentage, context.data_seed, context.choices))
        self.model, self.tokenizer = self._model_and_tokenizer(context)
        length = context.choices.values["max_seq_length"]
        self.data = data = in_turn(lambda: PretrainingData(arguments, texts, self.tokenizer, length, context.data_seed))
        self.data_report = data.report

        config, continues = self.model.config, bool(arguments.model_name_or_path)
        is_rotary = config.position_embedding_type == "rotary"
        from_text = (arguments.initialization or ("text" if is_rotary else "random")) == "text" and not continues
        parts: list[Any] = [MaskedTokenLoss(context.training.get("label_smoothing_factor", 0), data.frequency_losses)]
        metric_names = ["loss", "mlm_loss", "mlm_accuracy", "perplexity"]
        if data.collator.next_sentence:
            parts.append(NextSentenceLoss(config.next_sentence_compares))
            metric_names += ["nsp_loss", "nsp_accuracy"]
        self.topics = None
        if context.choices.keep("sample_losses", from_text and not data.collator.next_sentence):
            self.topics = Topics(config.vocab_size)
            parts += [BagOfWordsLoss(), TopicLoss(self.topics, config.hidden_size)]
        muon = not continues and "optim" not in context.training if arguments.muon is None else arguments.muon
        usual = {"learning_rate": defaults.pretraining_rate(self.model.config, muon, continues), **defaults.PRETRAINING}
        training = usual | self._usual_length(context) | context.training
        plan = Plan(
            model=self.model,
            collator=data.collator,
            objective=Joint(*parts) if parts[1:] else parts[0],
            train_rows=data.training,
            eval_rows=data.validation if len(data.validation) else None,
            metric_names=metric_names,
            training=training,
            usual_batch=self._usual_batch(context, training),
            muon=muon,
            minutes=arguments.max_minutes,
            initialize=partial(self._initialize, from_text) if from_text or self.topics else None,
            conclude=self._conclude,
        )
        return [plan]

    def _model_and_tokenizer(self, context: Context) -> tuple[BertHFForPreTraining, Any]:
        if checkpoint := context.checkpoint:
            return load_model(BertHFForPreTraining, checkpoint, new_head=False), load_tokenizer(checkpoint)
        arguments, in_turn = context.arguments, context.processes.in_turn
        size = arguments.model_size or defaults.model_size(self.texts.size, context.processes.device)
        size = context.choose_for_device("model_size", size)
        tokenizer = in_turn(lambda: choose_tokenizer(arguments, self.texts, size, context.data_seed))
        set_seed(context.seed)
        model, length = in_turn(lambda: starting_model(arguments, tokenizer, size))
        context.choices.keep("max_seq_length", length)
        context.choices.values |= {f"config.{name}": getattr(model.config, name) for name in OVERRIDABLE}
        return model, tokenizer_for_encoder(model.config, tokenizer)

    def _usual_length(self, context: Context) -> dict[str, float]:
        if context.arguments.max_minutes or {"num_train_epochs", "max_steps"} & context.training.keys():
            return {}
        tokens = self.data.training.lengths.sum()
        epochs = defaults.pretraining_epochs(self.model.config, tokens, context.processes.device)
        epochs = defaults.CONTINUED_EPOCHS if context.arguments.model_name_or_path else epochs
        return {"num_train_epochs": context.choose_for_device("epochs", epochs)}

    def _usual_batch(self, context: Context, training: dict[str, Any]) -> int:
        """It follows the run's tokens, by whichever limit ends the run first."""
        lengths = self.data.training.lengths
        tokens = self._tokens_within_limits(context, self.model.config, training, lengths.sum())
        return context.processes.gather(defaults.pretraining_batch(tokens, lengths.mean()))[0]

    @staticmethod
    def _tokens_within_limits(
        context: Context, config: BertHFConfig, training: dict[str, Any], corpus_tokens: float = np.inf
    ) -> float:
        processes, tokens = context.processes, training.get("num_train_epochs", np.inf) * corpus_tokens
        if training.get("max_steps", -1) > 0:
            tokens = defaults.tokens_in_steps(training["max_steps"])
        if minutes := context.arguments.max_minutes:
            flops = 60 * minutes * processes.count * rough_flops(processes.device, context.dtype)
            tokens = min(tokens, flops / flops_per_token(config, context.arguments.mlm_probability or 0.15))
        return tokens

    @torch.no_grad()
    def _initialize(self, from_text: bool, _: Path) -> None:
        tokens, documents = self.data.corpus.running_text(COUNTED_TOKENS)
        with torch.random.fork_rng(devices=[]):
            topics = None
            if self.topics:
                fit_topics(self.topics, tokens, documents)
                topics = self.topics.vectors[: self.model.config.vocab_size]
            if from_text:
                initialize_from_text(self.model, tokens, self.data.frequency_losses, topics)

    def announce(self) -> None:
        config = self.model.config
        shape = {
            "layers": config.num_hidden_layers,
            "width": config.hidden_size,
            "weights": self.model.num_parameters(),
        }
        logger.info("Data  %s", describe(self.data_report))
        logger.info("Model  %s", describe(shape | {"vocabulary": config.vocab_size}))
        if not len(self.data.validation):
            logger.info(NOTHING_HELD_OUT)

    def _conclude(self, trainer: "PackedTrainer", results: dict[str, float]) -> dict[str, float]:
        if not results["train_loss"]:
            raise InputError("No token was masked in the whole run, so there was nothing to predict. Give more text.")
        is_no_better = results.get("eval_mlm_loss", 0) >= results.get("eval_unigram_loss", np.inf)
        return results | {"learned_nothing": True} if is_no_better else results

    @torch.no_grad()
    def write_reports(self, folder: Path) -> None:
        """Writes no file: it logs the model's guesses for the middle token of a few texts."""
        rows, tokenizer = self.data.validation if len(self.data.validation) else self.data.corpus, self.tokenizer
        for index in np.unique(np.linspace(0, len(rows) - 1, 4).astype(int)):
            sample = rows.take(np.array([index]))
            ids = torch.tensor(sample.input_ids, dtype=torch.long)
            place = int(sample.lengths[0] if sample.first_lengths is None else sample.first_lengths[0]) // 2
            truth, ids[place] = int(ids[place]), tokenizer.mask_token_id
            states = self.model.encoder(ids[None].to(self.model.device)).last_hidden_state
            guesses = self.model.mlm(states[0, place]).topk(3).indices.tolist()
            logger.info(
                "%s\n    -> %s  (was: %s)",
                tokenizer.decode(ids[max(1, place - 10) : min(place + 10, len(ids) - 1)].tolist()),
                ", ".join(tokenizer.decode([guess]).strip() for guess in guesses),
                tokenizer.decode([truth]).strip(),
            )

    def card_text(self) -> CardText:
        return MASK_FILLING

    def closing_lines(self, results: dict[str, float]) -> list[str]:
        lines = [f"Trained on {results['train_tokens']:,} tokens in {results['train_runtime'] / 60:.1f} minutes."]
        if "eval_mlm_loss" in results:
            loss, baseline, accuracy = (
                results[f"eval_{name}"] for name in ("mlm_loss", "unigram_loss", "mlm_accuracy")
            )
            lines.append(f"On held-out text, {accuracy:.1%} of the masked tokens are right.")
            lines.append(f"The loss is {loss:.2f}; word frequencies alone score {baseline:.2f}.")
        if "eval_nsp_accuracy" in results:
            lines.append(f"Next-sentence prediction is right for {results['eval_nsp_accuracy']:.1%} of the pairs.")
        return lines
