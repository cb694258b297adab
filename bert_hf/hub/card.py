"""The model card: README.md with the Hub's metadata. It names no local path and quotes no training text."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

from bert_hf.hub.configs import looks_like_path
from bert_hf.model.configuration_bert_hf import LEAST_TRANSFORMERS

CARD = "README.md"
PLOTS = {"loss.png": "Training loss", "confusion_matrix.png": "Confusion matrix"}
Task = Literal["fill-mask", "text-classification"]

_NAME_IN_FOLDER = 'name = "."  # this folder'
_USE_HEADING = "## Use\n"


def write_card(
    folder: str | Path,
    *,
    task: Task,
    base_model: str | None,
    recipe: str | None,
    dataset_name: str | None,
    data: dict[str, int],
    settings: dict[str, Any],
    metrics: dict[str, float],
) -> None:
    """`folder` already holds the config, the tokenizer and the plots. Local paths among the arguments are left out."""
    folder = Path(folder)
    config = _read_json(folder / "config.json")
    base_model, dataset_name = _hub_name(base_model), _hub_name(dataset_name)
    recipe = recipe if recipe and re.fullmatch(r"[\w-]+", recipe) and not Path(recipe).is_file() else None
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "tags": ["bert-hf"],
        "base_model": base_model,
        "datasets": dataset_name and [dataset_name],
    }
    facts = {
        "base model": base_model,
        "recipe": recipe,
        "data set": dataset_name,
        "layers": config["num_hidden_layers"],
        "width": config["hidden_size"],
        "vocabulary": config["vocab_size"],
        "most tokens": config.get("max_seq_length") or config["max_position_embeddings"],
    }
    classifies = task == "text-classification"
    labels = config.get("id2label", {}) if classifies and config.get("problem_type") != "regression" else {}
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---",
        f"# {'Text classifier' if classifies else 'Masked language model'}\n\nTrained with bert-hf.",
        (remark := learned_nothing_remark(metrics)) and f"**{remark}**",
        _table("Model", "", facts.items()),
        pipeline_usage(folder, task, own_code=True),
        _table("Labels", "Id", sorted((int(index), str(label)) for index, label in labels.items())),
        _table("Results", "Metric", metrics.items()),
        *(f"![{caption}]({plot})" for plot, caption in PLOTS.items() if (folder / plot).exists()),
        _table("Data", "", data.items()),
        _table("Training", "Setting", ((key, value) for key, value in settings.items() if _is_public(key, value))),
    ]
    (folder / CARD).write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")


def learned_nothing_remark(results: Mapping[str, float]) -> str | None:
    if not results.get("learned_nothing"):
        return None
    return (
        "This model has learned nothing that the held-out data can show: it does no better than its baseline, or than "
        "guessing. Check the data with `bert-hf inspect`, then try more data, a longer run or another encoder."
    )


def usage(introduction: str, imports: str, code: str) -> str:
    """The card's section on use. `code` finds the model's folder or repo in the variable `name`."""
    return f"{_USE_HEADING}\n{introduction}\n\n```python\n{imports}\n\n{_NAME_IN_FOLDER}\n{code}\n```"


def pipeline_usage(folder: Path, task: Task, *, own_code: bool) -> str:
    if task == "fill-mask":
        example = 'f"This film is {model.tokenizer.mask_token}."'
    elif len(_read_json(folder / "config.json").get("text_columns") or ()) == 2:
        example = '{"text": "The first text.", "text_pair": "The second text."}'
    else:
        example = '"A text to classify."'
    return usage(
        f"The model's code comes with it, and needs transformers {LEAST_TRANSFORMERS} or newer. "
        "After `import bert_hf`, `trust_remote_code` is not needed."
        if own_code
        else "This is a stock transformers model, and needs no other code.",
        "from transformers import pipeline",
        f'model = pipeline("{task}", model=name{", trust_remote_code=True" * own_code})\nprint(model({example}))',
    )


def with_usage(card: str, section: str) -> str:
    """The card with another section on use, for an export."""
    replaced, found = re.subn(rf"^{_USE_HEADING}.*?^```$", lambda _: section, card, count=1, flags=re.S | re.M)
    return replaced if found else f"{card.rstrip()}\n\n{section}\n".lstrip()


def for_repo(card: str, repo_id: str, revision: str | None) -> str:
    """The card as it stands on the Hub, where its snippet names the repo."""
    if revision in (None, "main"):
        return card.replace(_NAME_IN_FOLDER, f'name = "{repo_id}"')
    download = f"snapshot_download({json.dumps(repo_id)}, revision={json.dumps(revision)})"
    return card.replace(f"\n{_NAME_IN_FOLDER}", f"from huggingface_hub import snapshot_download\n\nname = {download}")


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _hub_name(name: str | Path | None) -> str | None:
    is_repo_id = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name).exists()
    return str(name) if is_repo_id else None


def _is_public(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(_is_public(str(inner), item) for inner, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_public(key, item) for item in value)
    return not looks_like_path(value) and not key.endswith(("_token", "_dir", "_file", "_path")) and key != "token"


def _table(title: str, heading: str, rows: Iterable[tuple[Any, Any]]) -> str:
    lines = [f"| {key} | {_cell(value)} |" for key, value in rows if value is not None]
    return "\n".join([f"## {title}\n", f"| {heading} | |", "|---|---|", *lines]) if lines else ""


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    # As code, so that a label such as `<b>` or `*` shows as it was written.
    text = " ".join(str(getattr(value, "value", value)).splitlines()).replace("|", r"\|")
    return f"`` {text} ``" if "`" in text else f"`{text}`"
