"""`bert-hf demo`: the whole way, offline, on the small sample that ships with the package."""

import logging
from pathlib import Path
from typing import Any

from bert_hf.arguments import ClassifyArguments, DemoArguments, PredictArguments, PretrainArguments
from bert_hf.commands.classify import classify
from bert_hf.commands.predict import predict
from bert_hf.commands.pretrain import pretrain
from bert_hf.errors import closing_logger

logger = logging.getLogger(__name__)

_SAMPLE = Path(__file__).parent.parent / "sample"
_SENTENCES = [
    "A wonderful, moving film with a great cast.",
    "The plot was dull and the acting was terrible.",
    "I loved every minute of it.",
    "A boring waste of an evening.",
]


def demo(arguments: DemoArguments) -> list[dict[str, Any]] | None:
    encoder, classifier = (str(Path(arguments.output_dir, name)) for name in ("encoder", "classifier"))
    logger.info("1. Pretraining on a sample of film talk. It is model-written, and far too small for real use.")
    pretrain(
        PretrainArguments(
            train_file=[str(_SAMPLE / "film_talk.txt")],
            output_dir=encoder,
            overwrite=arguments.overwrite,
            model_size="tiny",
            config_overrides="hidden_size=128",
            training={"num_train_epochs": 30},
        )
    )
    _show_closing_lines()
    logger.info("\n2. Fine-tuning a sentiment classifier on it, from model-written and model-labelled reviews.")
    classify(
        ClassifyArguments(
            model_name_or_path=[encoder],
            train_file=[str(_SAMPLE / "reviews.csv")],
            output_dir=classifier,
            overwrite=arguments.overwrite,
            training={"num_train_epochs": 8},
        )
    )
    _show_closing_lines()
    logger.info("\n3. Classifying new sentences.")
    return predict(PredictArguments(model_name_or_path=classifier, text=_SENTENCES))


def _show_closing_lines() -> None:
    """The command line would hold them back until the whole demo is over."""
    for handler in closing_logger.handlers:
        handler.flush()
