"""Recipes: YAML files of flags, which the user's own flags override."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from bert_hf.arguments import PretrainArguments, RunArguments
from bert_hf.errors import InputError
from bert_hf.flags import parse_flags

# A flag of the user's also displaces the recipe's flags that would otherwise outrank or contradict it.
_DISPLACES = {
    "num_train_epochs": ["max_steps"],
    "max_minutes": ["max_steps", "num_train_epochs"],
    "per_device_train_batch_size": ["gradient_accumulation_steps"],
    "lr_scheduler_type": ["lr_scheduler_kwargs"],
    "dataset_name": ["train_file"],
    "train_file": [
        "dataset_name",
        "dataset_config_name",
        "train_split_name",
        "validation_split_name",
        "test_split_name",
    ],
}


def with_recipe[Arguments: RunArguments](arguments: Arguments) -> Arguments:
    """`arguments`, with what they leave open filled in from their recipe."""
    if arguments.training.get("max_steps", 1) <= 0:  # Trainer's way to leave it unset
        training = {name: value for name, value in arguments.training.items() if name != "max_steps"}
        arguments = dataclasses.replace(arguments, training=training)
    if arguments.recipe is None:
        return arguments
    try:
        recipe = parse_flags(type(arguments), _words(_read(arguments)))
    except InputError as error:
        raise InputError(f"--recipe {arguments.recipe}: {error}") from error
    training = recipe.pop("training", {})
    defaults = {field.name: field.default for field in dataclasses.fields(arguments) if field.name != "training"}
    given = {name: getattr(arguments, name) for name in defaults if getattr(arguments, name) != defaults[name]}
    for name in given | arguments.training:
        # A fine-tuning recipe's epochs stand under a time budget: more of them would overfit.
        if name != "max_minutes" or isinstance(arguments, PretrainArguments):
            for displaced in _DISPLACES.get(name, ()):
                training.pop(displaced, None)
                recipe.pop(displaced, None)
    if overrides := recipe.get("config_overrides"):
        shape = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
        kept = [item for item in overrides.split(",") if not ("model_size" in given and item.strip().startswith(shape))]
        given["config_overrides"] = ",".join(filter(None, [*kept, given.get("config_overrides")]))
    return type(arguments)(**recipe | given, training=training | arguments.training)


def _read(arguments: RunArguments) -> dict[str, Any]:
    job = type(arguments).__name__.removesuffix("Arguments").lower()
    shipped = {path.stem.partition("-")[2]: path for path in Path(__file__).parent.glob(f"{job}-*.yaml")}
    try:
        flags = yaml.safe_load(shipped.get(str(arguments.recipe), Path(str(arguments.recipe))).read_bytes())
    except OSError:
        others = f"neither a file nor one of {', '.join(sorted(shipped))}" if shipped else "not a file"
        raise InputError(f"this is {others}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"this is not valid YAML. {error}") from error
    if not isinstance(flags, dict):
        raise InputError("a recipe holds lines such as `learning_rate: 1e-4`.")
    if consents := flags.keys() & {"overwrite", "trust_remote_code"}:
        raise InputError(f"--{consents.pop()} can be given only as a flag, not in a recipe.")
    return flags


def _words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if name == "config_overrides" and isinstance(value, dict):
            value = ",".join(f"{key}={setting}" for key, setting in value.items())
        elif name.endswith("_strategy") and value is False:  # YAML reads a bare `no` as false
            value = "no"
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        words += [f"--{name}", *map(str, values)] if value is not None else []
    return words
