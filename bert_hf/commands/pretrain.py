"""`bert-hf pretrain`: from raw text to a tokenizer and an encoder."""

import logging
from typing import Any

from bert_hf.arguments import PretrainArguments
from bert_hf.errors import InputError
from bert_hf.hub.card import MASK_FILLING
from bert_hf.keywords import errors_naming
from bert_hf.runs.fit import check_flags, fit
from bert_hf.runs.run import NOTHING_HELD_OUT, Results, Run, Trained
from bert_hf.tasks.pretraining import defaults, reports
from bert_hf.tasks.pretraining.data import Corpora, PretrainingData, stream_texts
from bert_hf.tasks.pretraining.initialization import initialize
from bert_hf.tasks.pretraining.start import config_asked_for, refuse_contradictions, starting_point
from bert_hf.training.objectives import BagOfWordsLoss, Joint, MaskedTokenLoss, NextSentenceLoss, TopicLoss, Topics
from bert_hf.wording import of_the_data

logger = logging.getLogger(__name__)


@errors_naming(keywords=False)
def pretrain(arguments: PretrainArguments, callbacks: list | None = None) -> Results:
    """Trains, or resumes, and returns what `all_results.json` holds.

    >>> pretrain(PretrainArguments(train_file=["corpus.txt"], output_dir="out", max_minutes=10))
    """
    refuse_contradictions(arguments)
    with Run(arguments, callbacks, reports.summarize, default_recipe="modern") as run:
        # Of a stream, nothing is read yet: how much to read is one of the run's choices.
        texts = None if run.arguments.streaming else run.processes.in_turn(lambda: Corpora(run.arguments))
        contents = texts.fingerprints if texts else {"stream": str(run.arguments.training_source())}
        if run.recognize(contents | config_asked_for(run.arguments)):
            _train(run, texts or stream_texts(run))
        return run.conclude()


def _train(run: Run, texts: Corpora) -> None:
    arguments, in_turn = run.arguments, run.processes.in_turn

    # 1. The held-out lines are set aside before anything learns from the text. Then come the tokenizer and the samples.
    in_turn(lambda: texts.split(arguments.validation_split_percentage, run.data_seed, run.choices))
    model, tokenizer = starting_point(run, texts)
    length, config = run.choices.values["max_seq_length"], model.config
    data = in_turn(lambda: PretrainingData(arguments, texts, tokenizer, length, run.data_seed))

    # 2. The losses: MLM, and either NSP or by default the two that train a sample's mean state.
    usual_start = "text" if config.position_embedding_type == "rotary" else "random"
    starts_from_text = (arguments.initialization or usual_start) == "text" and not arguments.model_name_or_path
    losses: list[Any] = [MaskedTokenLoss(run.training.get("label_smoothing_factor", 0), data.frequency_losses)]
    metric_names, topics = ["loss", "mlm_loss", "mlm_accuracy", "perplexity"], None
    if data.collator.next_sentence:
        losses.append(NextSentenceLoss(config.next_sentence_compares))
        metric_names += ["nsp_loss", "nsp_accuracy"]
    if run.choices.keep("sample_losses", starts_from_text and not data.collator.next_sentence):
        topics = Topics(config.vocab_size)
        losses += [BagOfWordsLoss(), TopicLoss(topics, config.hidden_size)]

    # 3. Every mistake has been found by now, so the run takes its folder.
    settings = defaults.settings(run, config, data.training.lengths)
    check_flags(run, model, data.training, settings, metric_names)
    run.claim()
    logger.info("%s", of_the_data(data.report))
    shape = config.num_hidden_layers, config.hidden_size, f"{config.vocab_size:,}", model.num_parameters() / 1e6
    logger.info("The encoder has %d layers of width %d, a vocabulary of %s, and %.1f million weights.", *shape)
    validation = data.validation if len(data.validation) else None
    if validation is None:
        logger.info(NOTHING_HELD_OUT)

    # 4. The first weights, which the trainer sends to the other processes, and the training.
    if not run.start.checkpoint and (starts_from_text or topics):
        run.timed(lambda: run.processes.on_main(lambda: initialize(model, data, topics, starts_from_text)))
    objective = Joint(*losses) if losses[1:] else losses[0]
    trainer = fit(run, model, data.training, data.collator, objective, settings, validation=validation)
    if not trainer.training_figures["train_loss"]:
        raise InputError("No token was masked in the whole run, so there was nothing to predict. Give more text.")

    # 5. The scores, a few filled masks, and the saved model.
    scores = trainer.training_figures | reports.held_out_scores(trainer, data)
    run.processes.on_main(lambda: reports.log_filled_masks(model, tokenizer, validation or data.corpus))
    run.finish(Trained.by(trainer), scores, data.report, MASK_FILLING)
