"""From command-line words to an arguments dataclass. Only the training commands' own flags need transformers."""

import argparse
import dataclasses
import difflib
import numbers
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from bert_hf.errors import InputError

_COMMON_TRAINER_FLAGS = """\
Trainer's commonest flags (--help_all shows all). Unset, each is chosen for the run:
  --learning_rate R  --per_device_train_batch_size N  --gradient_accumulation_steps N
  --num_train_epochs N  --max_steps N  --warmup_steps N_OR_SHARE  --weight_decay D  --seed N
  --bf16 BOOL  --fp16 BOOL  --torch_compile BOOL  --gradient_checkpointing BOOL  --optim NAME
  --save_steps N  --eval_steps N  --logging_steps N  --report_to NAME  --use_cpu
  --push_to_hub  --hub_model_id USER/NAME  --hub_private_repo BOOL
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _boolean(word: str) -> bool:
    if word.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {word!r}")
    return word.lower() in ("true", "yes", "1")


def _value_type(field: dataclasses.Field) -> Any:
    is_optional = type(None) in typing.get_args(field.type)
    return typing.get_args(field.type)[0] if is_optional else field.type


def check_value(field: dataclasses.Field, value: Any) -> None:
    """For a keyword from Python, which no parser has seen."""
    wanted = _value_type(field)
    kinds = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str}
    if value is None or field.name == "label_column_name":  # a DataFrame's columns may be numbered
        return
    if typing.get_origin(wanted) is Literal and value not in typing.get_args(wanted):
        raise InputError(f"{field.name} is one of {', '.join(map(repr, typing.get_args(wanted)))}, not {value!r}.")
    if wanted in kinds and not isinstance(value, kinds[wanted]):
        raise InputError(f"{field.name} takes a value of type {wanted.__name__}, not {value!r}.")


def _own_parser(kind: type, program: str) -> _Parser:
    parser = _Parser(
        program,
        usage="%(prog)s [flags]",
        description=kind.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for field in dataclasses.fields(kind):
        if field.name == "training":
            parser.epilog = _COMMON_TRAINER_FLAGS
            continue
        value_type = _value_type(field)
        options: dict[str, Any] = {"type": value_type, "metavar": "N" if value_type in (int, float) else "X"}
        if value_type is bool:
            options = {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
        elif typing.get_origin(value_type) is Literal:
            options = {"choices": typing.get_args(value_type)}
        elif typing.get_origin(value_type) is list:
            options = {"nargs": "+", "action": "extend", "metavar": "X"}
        parser.add_argument(f"--{field.name}", help=field.metadata["help"], **options)
    return parser


def _trainer_parser() -> argparse.ArgumentParser:
    from transformers import HfArgumentParser, TrainingArguments
    from transformers.hf_argparser import string_to_bool

    parser = HfArgumentParser(TrainingArguments, usage=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
    parser.error = _Parser().error
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # so that what the user set can be told from what is left to us
        if action.type is string_to_bool:
            action.nargs, action.const = "?", True
    return parser


def parse_flags(kind: type, words: Sequence[str], program: str = "bert-hf") -> dict[str, Any]:
    """The fields of `kind` that `words` set. Trainer's flags come under "training"."""
    parser = _own_parser(kind, program)
    trains = parser.epilog is not None
    if "--help_all" in words:
        print(parser.format_help(), _trainer_parser().format_help() if trains else "", sep="\n")
        parser.exit()
    own, rest = parser.parse_known_args(words)
    values, known = vars(own), list(parser._option_string_actions)
    if trains and rest:
        trainer_parser = _trainer_parser()
        training, rest = trainer_parser.parse_known_args(rest)
        values["training"] = vars(training)
        known += [flag for flag in trainer_parser._option_string_actions if "-" not in flag[2:]]
    if rest:
        matches = difflib.get_close_matches(rest[0], known, 1)
        parser.error(f"{rest[0]} is not a flag of this command{f'; did you mean {matches[0]}' if matches else ''}")
    return values
