"""`bert-hf pretrain`: from raw text to a tokenizer and a pretrained encoder."""

import logging
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, set_seed

from bert_hf.arguments import PretrainArguments
from bert_hf.commands.configs import (
    OVERRIDABLE,
    checked_length,
    overrides,
    own_tokenizer,
    tokenizer_fields,
    tokenizer_for,
)
from bert_hf.commands.pretraining_data import PretrainingData, Texts
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.coverage import with_missing_characters
from bert_hf.data.ragged import IGNORED
from bert_hf.data.tokenizer_training import TokenizerSettings, train_tokenizer
from bert_hf.errors import InputError
from bert_hf.hub.configs import checked_config
from bert_hf.hub.loading import load_config, load_model, load_tokenizer
from bert_hf.model import BertHFConfig, BertHFForPreTraining
from bert_hf.recipes import with_recipe
from bert_hf.runs.run import Run
from bert_hf.runs.stage import Stage
from bert_hf.training import defaults
from bert_hf.training.device import rough_flops
from bert_hf.training.inference import pretraining_metric_names
from bert_hf.training.initialization import COUNTED_TOKENS, initialize_from_text
from bert_hf.training.losses import PretrainingLoss
from bert_hf.training.progress_bar import describe

logger = logging.getLogger(__name__)


def pretrain(arguments: PretrainArguments) -> dict[str, float]:
    """Returns what `all_results.json` holds.

    >>> pretrain(PretrainArguments(train_file=["corpus.txt"], output_dir="out", training={"num_train_epochs": 2}))
    """
    _refuse_contradictions(arguments)
    # The default recipe comes in only after a resumed run has been recognised, since a new release may change it.
    is_default_recipe = arguments.recipe in (None, "modern")
    arguments = with_recipe(replace(arguments, recipe=None) if is_default_recipe else arguments)
    with Run(arguments) as run:
        in_turn = run.processes.in_turn
        texts = in_turn(lambda: Texts(arguments))
        contents = {"corpus": texts.training.fingerprint, "validation data": texts.validation.fingerprint}
        if not run.recognize(contents | _asked_of_the_config(arguments)):
            return run.conclude()
        arguments = run.settle(with_recipe(replace(arguments, recipe="modern")) if is_default_recipe else arguments)
        in_turn(lambda: texts.split(arguments.validation_split_percentage, run.data_seed, run.choices))
        size = run.choose_for_device("model_size", arguments.model_size or defaults.model_size(texts.size, run.device))
        set_seed(run.seed)
        if checkpoint := run.start.checkpoint:
            tokenizer, model = load_tokenizer(checkpoint), load_model(BertHFForPreTraining, checkpoint, new_head=False)
            length = run.choices.values["max_seq_length"]
        else:
            tokenizer = in_turn(lambda: choose_tokenizer(arguments, texts, size, run.data_seed))
            model, length = in_turn(lambda: _model(arguments, tokenizer, size))
            tokenizer = tokenizer_for(model.config, tokenizer)
            run.choices.keep("max_seq_length", length)
            run.choices.values |= {f"config.{name}": getattr(model.config, name) for name in OVERRIDABLE}
        data = in_turn(lambda: PretrainingData(arguments, texts, tokenizer, length, run.data_seed))
        stage = _stage(run, arguments, model.config, data)
        run.claim()
        seconds = run.processes.on_main(lambda: _initialize(run, arguments, model, data))
        _train(run, stage, model, tokenizer, data, seconds)
        return run.conclude()


def _asked_of_the_config(arguments: PretrainArguments) -> dict[str, Any]:
    asked = overrides(arguments.config_overrides)
    if arguments.model_size:
        layers, width, _ = defaults.SIZES[arguments.model_size]
        asked = {"num_hidden_layers": layers, "hidden_size": width} | asked
    return {f"config.{name}": value for name, value in asked.items()}


def _refuse_contradictions(arguments: PretrainArguments) -> None:
    of_a_new_tokenizer = ["tokenizer_type", "vocab_size", "lowercase", "min_frequency", "limit_alphabet"]
    of_a_new_model = [*of_a_new_tokenizer, "model_size", "initialization"]
    settled_by = {"tokenizer_name": of_a_new_tokenizer, "model_name_or_path": of_a_new_model}
    for source, names in settled_by.items():
        for name in names:
            if getattr(arguments, source) and getattr(arguments, name) is not None:
                raise InputError(f"--{name} is settled by --{source}. Leave one of them out.")


def choose_tokenizer(arguments: PretrainArguments, texts: Texts, size: str, seed: int) -> PreTrainedTokenizerBase:
    if existing := arguments.tokenizer_name or arguments.model_name_or_path:
        return with_missing_characters(load_tokenizer(existing, arguments.trust_remote_code), texts.sample)
    settings = TokenizerSettings(
        kind=arguments.tokenizer_type or "lossless",
        vocab_size=arguments.vocab_size or defaults.SIZES[size][2],
        lowercase=arguments.tokenizer_type != "bpe" if arguments.lowercase is None else arguments.lowercase,
        min_frequency=2 if arguments.min_frequency is None else arguments.min_frequency,
        limit_alphabet=arguments.limit_alphabet,
    )
    return train_tokenizer(texts.training.dataset, texts.training.fingerprint, texts.training_lines, settings, seed)


def _model(
    arguments: PretrainArguments, tokenizer: PreTrainedTokenizerBase, size: str
) -> tuple[BertHFForPreTraining, int]:
    """The model, and the most tokens in a sample."""
    changes = overrides(arguments.config_overrides)
    pairs = arguments.objective == "mlm+nsp"
    if name := arguments.model_name_or_path:
        config = load_config(name)
        length = checked_length(arguments.max_seq_length or min(512, config.max_position_embeddings), config)
        changes.setdefault("max_position_embeddings", max(length, config.max_position_embeddings))
        changes["next_sentence_head"] = pairs or config.next_sentence_head
        model = load_model(BertHFForPreTraining, name, **changes)
        change_vocabulary(model, own_tokenizer(name, arguments.trust_remote_code), tokenizer)
        model.config.update(tokenizer_fields(tokenizer))
        return model, length

    length = arguments.max_seq_length or 128
    fields = {
        **defaults.shape(size, changes),
        "max_position_embeddings": length,
        **changes,
        **tokenizer_fields(tokenizer),
        "vocab_size": len(tokenizer),
        "next_sentence_head": pairs,
        "from_scratch": True,
    }
    config = checked_config("--config_overrides", fields)
    return BertHFForPreTraining(config), checked_length(length, config)


def _stage(run: Run, arguments: PretrainArguments, config: BertHFConfig, data: PretrainingData) -> Stage:
    training, lengths = run.training, data.training.lengths
    target_share, continued = data.probability, bool(arguments.model_name_or_path)
    length: dict[str, float] = {}
    if not arguments.max_minutes and not {"num_train_epochs", "max_steps"} & training.keys():
        epochs = 3.0 if continued else defaults.pretraining_epochs(config, lengths.sum(), run.device)
        length = {"num_train_epochs": run.choose_for_device("epochs", epochs)}

    # The batch follows the run's tokens, by whichever limit ends the run first.
    limits = [(length | training).get("num_train_epochs", np.inf) * lengths.sum()]
    if training.get("max_steps", -1) > 0:
        limits = [defaults.tokens_in_steps(training["max_steps"])]
    if arguments.max_minutes:
        flops = 60 * arguments.max_minutes * run.processes.count * rough_flops(run.device, run.dtype)
        limits.append(flops / defaults.flops_per_token(config, target_share))
    batch = run.processes.gather(defaults.pretraining_batch(min(limits), lengths.mean()))[0]

    muon = arguments.muon
    if muon is None:
        muon = not continued and "optim" not in training
    usual = {"learning_rate": defaults.pretraining_rate(config, muon, continued), **defaults.PRETRAINING, **length}
    return Stage(
        run,
        run.path,
        config,
        data.training,
        usual | training,
        usual_batch=batch,
        muon=muon,
        minutes=arguments.max_minutes,
        target_share=target_share,
        metrics=pretraining_metric_names(data.has_pairs) if len(data.validation) else [],
    )


def _initialize(run: Run, arguments: PretrainArguments, model: BertHFForPreTraining, data: PretrainingData) -> float:
    """Returns the seconds that it took. The other processes get these weights from the trainer."""
    start = time.monotonic()
    kind = arguments.initialization or ("text" if model.config.position_embedding_type == "rotary" else "random")
    if kind == "text" and not arguments.model_name_or_path and not run.start.checkpoint:
        with torch.random.fork_rng(devices=[]):
            initialize_from_text(model, data.drawn.running_text(COUNTED_TOKENS), data.frequency_losses)
    return time.monotonic() - start


def _train(
    run: Run,
    stage: Stage,
    model: BertHFForPreTraining,
    tokenizer: PreTrainedTokenizerBase,
    data: PretrainingData,
    seconds_spent: float,
) -> None:
    config = model.config
    shape = {"layers": config.num_hidden_layers, "width": config.hidden_size, "weights": model.num_parameters()}
    logger.info("Data  %s", describe(data.report))
    logger.info("Model  %s", describe(shape | {"vocabulary": config.vocab_size}))

    inference = stage.inference(model)
    loss = PretrainingLoss(data.has_pairs, stage.args.label_smoothing_factor)
    trainer = stage.trainer(
        model, tokenizer, loss, lambda: inference.pretraining_metrics(data.validation, data.frequency_losses)
    )
    trainer.pace.progress.seconds = seconds_spent  # learning from counts is training time too
    results = trainer.fit(run.start.checkpoint)
    if not results["train_loss"]:
        raise InputError("No token was masked in the whole run, so there was nothing to predict. Train on more text.")
    if stage.metrics:
        results |= trainer.final_metrics()
    if results.get("eval_mlm_loss", 0) >= results.get("eval_unigram_loss", np.inf):
        results["learned_nothing"] = True
    run.save(trainer, results, {"task": "fill-mask", "data": data.report, "settings": stage.summary})
    if run.processes.is_main:
        _show_filled_masks(model, tokenizer, data)


def _show_filled_masks(model: BertHFForPreTraining, tokenizer: PreTrainedTokenizerBase, data: PretrainingData) -> None:
    source = data.validation if len(data.validation) else data.training
    model.eval()
    for index in np.unique(np.linspace(0, len(source) - 1, 4).astype(int)):
        sample = source.draw(np.array([index]), epoch=0)
        assert sample.targets is not None
        ids = np.where(sample.targets == IGNORED, sample.input_ids, sample.targets)
        place = int(sample.lengths[0] if sample.first_lengths is None else sample.first_lengths[0]) // 2
        truth, ids[place] = ids[place], tokenizer.mask_token_id
        with torch.no_grad():
            states = model.encoder(torch.from_numpy(ids)[None].long().to(model.device)).last_hidden_state
            guesses = model.mlm(states[0, place]).topk(3).indices.tolist()
        logger.info(
            "%s\n    -> %s  (was: %s)",
            tokenizer.decode(ids[max(1, place - 10) : min(place + 10, len(ids) - 1)].tolist()),
            ", ".join(tokenizer.decode([guess]).strip() for guess in guesses),
            tokenizer.decode([int(truth)]).strip(),
        )
