"""`bert-hf classify`: from labelled texts to a classifier."""

import logging
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.arguments import ClassifyArguments
from bert_hf.commands.adapt import Adaptation
from bert_hf.commands.configs import checked_length, tokenizer_fields, tokenizer_for
from bert_hf.commands.labelled_data import LabelledData, encoder_for
from bert_hf.commands.run import Run, weights_digest
from bert_hf.commands.scoring import Scored
from bert_hf.commands.stage import Stage
from bert_hf.data.cache import digest
from bert_hf.data.classification import ClassificationSamples, sample_lengths
from bert_hf.data.labels import REGRESSION, SINGLE_LABEL
from bert_hf.errors import InputError
from bert_hf.hub.loading import load_config, load_model, load_tokenizer
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.recipes import with_recipe
from bert_hf.training import defaults, metrics
from bert_hf.training.losses import ClassificationLoss
from bert_hf.training.progress_bar import describe

logger = logging.getLogger(__name__)


def classify(arguments: ClassifyArguments) -> dict[str, float]:
    """Returns what `all_results.json` holds.

    >>> classify(ClassifyArguments(model_name_or_path="encoder", train_file=["reviews.csv"], output_dir="out"))
    """
    arguments = with_recipe(arguments)
    if not (name := arguments.model_name_or_path):
        raise InputError("Name the encoder to start from, such as --model_name_or_path google-bert/bert-base-uncased.")
    with Run(arguments) as run:
        in_turn = run.processes.in_turn
        data = in_turn(lambda: LabelledData(arguments, run.data_seed))
        class_weights = data.class_weights(arguments.class_weights)
        base, base_tokenizer = in_turn(lambda: (load_config(name), load_tokenizer(name, arguments.trust_remote_code)))
        fields = _classifier_fields(arguments, base, base_tokenizer, data)
        set_seed(run.seed)
        model = in_turn(lambda: load_model(BertHFForSequenceClassification, name, **fields))
        checkpointing = run.training.get("gradient_checkpointing") or run.training.get("activation_checkpointing")
        if checkpointing and base.backbone and not model.encoder.backbone.supports_gradient_checkpointing:
            raise InputError(f"{name} does not support --gradient_checkpointing. Lower the batch size instead.")
        model.encoder.requires_grad_(not arguments.freeze_encoder)
        tokenizer = tokenizer_for(model.config, base_tokenizer)
        encoder = encoder_for(model.config, tokenizer)
        samples = in_turn(lambda: {key: split.samples(encoder) for key, split in data.splits.items() if split})

        batch = defaults.fine_tuning_batch(len(samples["train"]))
        training = _training(run, arguments, model.config, len(samples["train"]), batch)
        minutes, adaptation = arguments.max_minutes, None
        if epochs := arguments.adapt_epochs:
            share = minutes and minutes * epochs / (epochs + training["num_train_epochs"])
            adaptation = Adaptation(run, data.training, base, base_tokenizer, fields["max_seq_length"], epochs, share)
            minutes = minutes and share and minutes - share
        muon, scores = bool(arguments.muon), metrics.NAMES[data.labels.problem_type] if "eval" in samples else []
        stage = Stage(run, run.path, model.config, samples["train"], training, batch, muon, minutes, 0, scores)

        identity = {
            **{f"{key} data": split and split.examples.fingerprint for key, split in data.splits.items()},
            "tokenizer": digest(tokenizer.backend_tokenizer.to_str()),
            "starting weights": weights_digest(model.encoder),
            **{
                f"adaptation's {key}": value for key, value in (adaptation.stage.identity if adaptation else {}).items()
            },
        }
        if run.claim(identity | stage.identity):
            for merge in data.labels.merges:
                logger.info("%s", merge)
            logger.info("Data  %s", describe(data.report | {"max_seq_length": fields["max_seq_length"]}))
            if adaptation:
                adaptation.train()
                model.encoder.load_state_dict(load_model(type(model.encoder), adaptation.folder).state_dict())
            _train(run, stage, model, tokenizer, data, samples, class_weights)
        return run.conclude()


def _classifier_fields(
    arguments: ClassifyArguments, base: BertHFConfig, tokenizer: PreTrainedTokenizerBase, data: LabelledData
) -> dict[str, Any]:
    examples, labels, targets = data.training.examples, data.labels, data.training_targets
    length = arguments.max_seq_length or defaults.classifier_length(
        sample_lengths(examples.dataset, data.training.rows, tokenizer), base
    )
    fields = {
        **tokenizer_fields(tokenizer, base),
        "id2label": dict(enumerate(labels.names)),
        "label2id": {name: index for index, name in enumerate(labels.names)},
        "problem_type": labels.problem_type,
        "keep_labels_apart": labels.keep_apart,
        "text_columns": examples.text_columns,
        "label_column": examples.label_column,
        "max_seq_length": checked_length(length, base),
        "truncation": arguments.truncation or "head_tail",
        "pooling": arguments.pooling or "last4",
        "classifier_dropout": base.hidden_dropout_prob,
    }
    if labels.problem_type == REGRESSION:
        fields |= {"target_mean": float(targets.mean()), "target_scale": float(targets.std(dtype=np.float64)) or 1.0}
    return fields


def _training(run: Run, arguments: ClassifyArguments, config: BertHFConfig, samples: int, batch: int) -> dict[str, Any]:
    if run.training.get("label_smoothing_factor") and config.problem_type != SINGLE_LABEL:
        raise InputError("--label_smoothing_factor applies only where each text has one class.")
    usual = {
        **defaults.FINE_TUNING,
        "learning_rate": defaults.FROZEN_ENCODER_RATE
        if arguments.freeze_encoder
        else defaults.fine_tuning_rate(config),
        "num_train_epochs": defaults.fine_tuning_epochs(samples, batch),
        "metric_for_best_model": metrics.NAMES[config.problem_type][0],
        "eval_strategy": "steps" if "eval_steps" in run.training else "epoch",
    }
    return usual | run.training


def _train(
    run: Run,
    stage: Stage,
    model: BertHFForSequenceClassification,
    tokenizer: PreTrainedTokenizerBase,
    data: LabelledData,
    samples: dict[str, ClassificationSamples],
    class_weights: np.ndarray | None,
) -> None:
    inference, known = stage.inference(model), data.training_targets
    latest: dict[str, tuple[int, Scored]] = {}

    def scored(key: str, step: int) -> Scored:
        """The model's answers on a split. Those of the last evaluation serve again if its weights are the best."""
        if key not in latest or latest[key][0] != step:
            split = data.splits[key]
            assert split is not None
            latest[key] = step, Scored(model, split, inference.logits(samples[key]))
        return latest[key][1]

    weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32, device=run.device)
    loss = ClassificationLoss(weights, stage.args.label_smoothing_factor)
    trainer = stage.trainer(model, tokenizer, loss, lambda: scored("eval", trainer.state.global_step).metrics(known))
    results = trainer.fit()
    if "eval" in samples:
        results |= trainer.final_metrics()
    final = None
    if held_out := [key for key in ("test", "eval") if key in samples]:
        final = scored(held_out[0], trainer.state.best_global_step or trainer.state.global_step)
        results |= final.metrics(known, "test_") if "test" in samples else {}
    card = {"task": "text-classification", "data": data.report, "settings": stage.summary}
    run.save(trainer, results, card, final.explain if final else None)
