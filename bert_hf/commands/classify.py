"""`bert-hf classify`: from labelled texts to a classifier."""

import logging
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import ClassifyArguments
from bert_hf.commands.adapt import Adaptation
from bert_hf.commands.classifier_start import ClassifierStart
from bert_hf.commands.labelled_data import LabelledData, encoder_for
from bert_hf.commands.scoring import REPORT_FILES, Scored
from bert_hf.data.classification import ClassificationSamples
from bert_hf.data.coverage import Coverage
from bert_hf.data.labels import SINGLE_LABEL
from bert_hf.errors import InputError
from bert_hf.hub.loading import load_model
from bert_hf.model import BertHFConfig, BertHFForSequenceClassification
from bert_hf.recipes import with_recipe
from bert_hf.runs.run import Run
from bert_hf.runs.stage import Stage
from bert_hf.training import defaults, metrics
from bert_hf.training.losses import ClassificationLoss
from bert_hf.training.progress_bar import describe

logger = logging.getLogger(__name__)


def classify(arguments: ClassifyArguments) -> dict[str, float]:
    """Returns what `all_results.json` holds.

    >>> classify(ClassifyArguments(model_name_or_path="encoder", train_file=["reviews.csv"], output_dir="out"))
    """
    arguments = with_recipe(arguments)
    if not arguments.model_name_or_path:
        raise InputError("Name the encoder to start from, such as --model_name_or_path google-bert/bert-base-uncased.")
    with Run(arguments, REPORT_FILES) as run:
        in_turn = run.processes.in_turn
        data = in_turn(lambda: LabelledData(arguments))
        if not run.recognize(data.fingerprints):
            return run.conclude()
        arguments = run.settle(arguments)
        classifier = in_turn(lambda: ClassifierStart(run, arguments, data))
        model, tokenizer = classifier.model, classifier.tokenizer
        checkpointing = run.training.get("gradient_checkpointing") or run.training.get("activation_checkpointing")
        if checkpointing and model.config.backbone and not model.encoder.backbone.supports_gradient_checkpointing:
            raise InputError("This encoder does not support --gradient_checkpointing. Lower the batch size instead.")
        model.encoder.requires_grad_(not arguments.freeze_encoder)
        encoder = encoder_for(model.config, tokenizer)
        samples = in_turn(lambda: {key: split.samples(encoder) for key, split in data.splits.items()})
        data.report |= Coverage.measure(tokenizer, data.sample).report()
        weights = data.class_weights(arguments.class_weights)
        class_weights: list[float] = run.choices.keep(
            "weights of the classes", [] if weights is None else weights.tolist()
        )

        batch = defaults.fine_tuning_batch(len(samples["train"]))
        training = _training(run, arguments, model.config, len(samples["train"]), batch)
        minutes, adaptation = arguments.max_minutes, None
        if epochs := arguments.adapt_epochs:
            adapting_minutes = None
            if minutes:
                adapting_minutes = minutes * epochs / (epochs + training["num_train_epochs"])
                minutes -= adapting_minutes
            if not run.start.checkpoint:
                tokenizers = classifier.own_tokenizer, classifier.extended_tokenizer
                length = model.config.max_seq_length
                adaptation = Adaptation(run, data.training, model.config, *tokenizers, length, epochs, adapting_minutes)
        muon, scores = bool(arguments.muon), metrics.NAMES[data.labels.problem_type] if "eval" in samples else []
        stage = Stage(run, run.path, model.config, samples["train"], training, batch, muon, minutes, 0, scores)

        run.claim()
        for merge in data.labels.merges:
            logger.info("%s", merge)
        logger.info("Data  %s", describe(data.report | {"max_seq_length": model.config.max_seq_length}))
        if class_weights and not arguments.class_weights:
            rare = {name: weight for name, weight in zip(data.labels.names, class_weights, strict=True) if weight > 1}
            logger.info("Rare classes weigh more, unless you pass --class_weights none:  %s", describe(rare))
        if adaptation:
            adaptation.train()
            model.encoder.load_state_dict(load_model(type(model.encoder), adaptation.folder).state_dict())
        _train(run, stage, model, tokenizer, data, samples, class_weights)
        return run.conclude()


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
    class_weights: list[float],
) -> None:
    inference, known = stage.inference(model), data.training_targets
    latest: dict[str, tuple[int, Scored]] = {}

    def scored(key: str, step: int) -> Scored:
        """The model's answers on a split. Those of the last evaluation serve again if its weights are the best."""
        if key not in latest or latest[key][0] != step:
            latest[key] = step, Scored(model, data.splits[key], inference.logits(samples[key]))
        return latest[key][1]

    weights = torch.tensor(class_weights, device=run.device) if class_weights else None
    loss = ClassificationLoss(weights, stage.args.label_smoothing_factor)
    trainer = stage.trainer(model, tokenizer, loss, lambda: scored("eval", trainer.state.global_step).metrics(known))
    results = trainer.fit(run.start.checkpoint)
    if "eval" in samples:
        results |= trainer.final_metrics()
    final = None
    if held_out := [key for key in ("test", "eval") if key in samples]:
        final = scored(held_out[0], trainer.state.best_global_step or trainer.state.global_step)
        results |= final.metrics(known, "test_") if "test" in samples else {}
        results |= {"learned_nothing": True} if final.is_no_better_than_guessing() else {}
    card = {"task": "text-classification", "data": data.report, "settings": stage.summary}
    run.save(trainer, results, card, final.explain if final else None)
