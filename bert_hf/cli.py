"""The `bert-hf` command."""

import importlib
import io
import json
import logging
import logging.handlers
import os
import sys
from collections.abc import Sequence

from bert_hf import arguments
from bert_hf.errors import InputError, RunStopped, closing_logger
from bert_hf.flags import parse_flags
from bert_hf.imports import without_collecting

COMMANDS = {
    "pretrain": arguments.PretrainArguments,
    "classify": arguments.ClassifyArguments,
    "suggest": arguments.SuggestArguments,
    "tag": arguments.TagArguments,
    "predict": arguments.PredictArguments,
    "evaluate": arguments.EvaluateArguments,
    "inspect": arguments.InspectArguments,
    "export": arguments.ExportArguments,
    "push": arguments.PushArguments,
    "demo": arguments.DemoArguments,
}


def main(words: Sequence[str] | None = None) -> None:
    """Messages go to standard error. What a command returns goes to standard output, as JSON."""
    name, *flags = (sys.argv[1:] if words is None else words) or ["--help"]
    if name not in COMMANDS:
        listing = "".join(f"\n  {command:10}{kind.__doc__}" for command, kind in COMMANDS.items())
        print(f"usage: bert-hf COMMAND [flags]; bert-hf COMMAND --help lists its flags\n{listing}")
        sys.exit(0 if name in ("-h", "--help") else f"error: {name} is not a command.")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's may lack the letters of the user's labels
    logger = logging.getLogger("bert_hf")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    # What a user must not miss waits until the results have been printed.
    closing = logging.handlers.MemoryHandler(100, logging.CRITICAL, logging.StreamHandler())
    closing_logger.handlers, closing_logger.propagate = [closing], False
    try:
        with without_collecting():
            parsed = COMMANDS[name](**parse_flags(COMMANDS[name], flags, f"bert-hf {name}"))
            command = getattr(importlib.import_module(f"bert_hf.commands.{name}"), name)
        result = command(parsed)
        # A person has the closing lines, and all_results.json. A program that reads the output gets the JSON.
        is_summed_up = closing.buffer and sys.stdout.isatty()
        if result is not None and not is_summed_up and logger.isEnabledFor(logging.INFO):
            print(json.dumps(result, indent=2, ensure_ascii=False, default=str), flush=True)
    except (InputError, RunStopped, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        closing.close()
        closing_logger.handlers, closing_logger.propagate = [], True
