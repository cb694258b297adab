"""The model card: README.md with the Hub's metadata. It names no local path and quotes no training text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from bert_hf.model.configuration_bert_hf import LEAST_TRANSFORMERS, BertHFConfig
from bert_hf.wording import of_the_data, of_the_training

CARD = "README.md"
PLOTS = {"loss.png": "Training loss", "confusion_matrix.png": "Confusion matrix"}

_TEMPLATE = Path(__file__).with_name("card_template.md")
_NAME_IN_FOLDER = 'name = "."  # this folder'
_USE_HEADING = "## Use\n"


@dataclass(frozen=True)
class CardText:
    """What a task says of its models."""

    title: str
    pipeline_tag: str
    example: str  # Python code for the arguments of a call to the pipeline `model`
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Summary:
    """A run's results for a person."""

    lines: Sequence[str] = ()
    remarks: Sequence[str] = ()  # what must not be missed: last on the screen, and first in the card


MASK_FILLING = CardText("Masked language model", "fill-mask", 'f"This film is {model.tokenizer.mask_token}."')


def classifier_text(config: BertHFConfig, options: str = "") -> CardText:
    example = '"A text to classify."'
    if len(config.text_columns or ()) == 2:
        example = '{"text": "The first text.", "text_pair": "The second text."}'
    labels = [] if config.problem_type == "regression" else config.label_names
    return CardText("Text classifier", "text-classification", example + options, labels)


def tagger_text(config: BertHFConfig) -> CardText:
    example = '"A text to tag.", aggregation_strategy="simple"'
    return CardText("Word tagger", "token-classification", example, config.label_names)


def write_card(
    folder: Path,
    text: CardText,
    *,
    base_model: str | None,
    recipe: str | None,
    dataset_name: str | None,
    data: dict[str, float],
    settings: dict[str, Any],
    metrics: dict[str, Any],
    summary: Summary | None = None,
) -> None:
    """`folder` already holds the config and the plots. Local paths among the arguments are left out."""
    config = json.loads((folder / "config.json").read_bytes())
    base_model, dataset_name = _hub_name(base_model), _hub_name(dataset_name)
    is_named = recipe and re.fullmatch(r"[\w-]+", recipe) and not Path(recipe).is_file()
    trained = f" It was trained with {of_the_training(settings)}." if "optimizer" in settings else ""
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=text.pipeline_tag,
        tags=["bert-hf"],
        base_model=base_model,
        datasets=[dataset_name] if dataset_name else None,
    )
    card = ModelCard.from_template(
        metadata,
        template_str=_TEMPLATE.read_text("utf-8"),
        title=text.title,
        summary=summary or Summary(),
        base_model=base_model,
        recipe=recipe if is_named else None,
        dataset_name=dataset_name,
        config=config,
        length=config.get("max_seq_length") or config["max_position_embeddings"],
        training=of_the_data(data) + trained,
        usage=pipeline_usage(text, own_code=True),
        labels=list(map(_cell, text.labels)),
        metrics=_rows_with_intervals(metrics),
        plots=[(file, caption) for file, caption in PLOTS.items() if (folder / file).exists()],
        data=_rows(data.items()),
        settings=_rows((key, value) for key, value in settings.items() if _is_public(key, value)),
    )
    (folder / CARD).write_text(f"{card.content}\n", encoding="utf-8")


def usage(introduction: str, imports: str, code: str) -> str:
    """The card's section on use. `code` finds the model's folder or repo in the variable `name`."""
    return f"{_USE_HEADING}\n{introduction}\n\n```python\n{imports}\n\n{_NAME_IN_FOLDER}\n{code}\n```"


def pipeline_usage(text: CardText, *, own_code: bool) -> str:
    introduction, options = "This is a stock transformers model, and needs no other code.", ""
    if own_code:
        options = ", trust_remote_code=True"
        introduction = (
            f"The model's code comes with it, and needs transformers {LEAST_TRANSFORMERS} or newer. "
            "After `import bert_hf`, `trust_remote_code` is not needed."
        )
    code = f'model = pipeline("{text.pipeline_tag}", model=name{options})\nprint(model({text.example}))'
    return usage(introduction, "from transformers import pipeline", code)


def with_usage(card: str, section: str) -> str:
    """The card with another section on use, for an export."""
    replaced, found = re.subn(rf"^{_USE_HEADING}.*?^```$", lambda _: section, card, count=1, flags=re.S | re.M)
    return replaced if found else f"{card.rstrip()}\n\n{section}\n".lstrip()


def without_scores(card: str) -> str:
    """For an export whose answers may differ from its source's."""
    return re.sub(r"^## (Summary|Results)\n.*?(?=^## |\Z)|^\*\*[^\n]*\*\*\n\n", "", card, flags=re.S | re.M)


def for_repo(card: str, repo_id: str, revision: str | None) -> str:
    """The card as it stands on the Hub, where its snippet names the repo."""
    if revision in (None, "main"):
        return card.replace(_NAME_IN_FOLDER, f'name = "{repo_id}"')
    download = f"snapshot_download({json.dumps(repo_id)}, revision={json.dumps(revision)})"
    return card.replace(f"\n{_NAME_IN_FOLDER}", f"from huggingface_hub import snapshot_download\n\nname = {download}")


def looks_like_path(value: Any) -> bool:
    return isinstance(value, Path) or isinstance(value, str) and ("/" in value or "\\" in value)


def _hub_name(name: str | Path | None) -> str | None:
    is_repo_id = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name).exists()
    return str(name) if is_repo_id else None


def _is_public(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(_is_public(str(inner), item) for inner, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_public(key, item) for item in value)
    return not looks_like_path(value) and not key.endswith(("_token", "_dir", "_file", "_path")) and key != "token"


def _rows(items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, str]]:
    return [(name, _cell(value)) for name, value in items if value is not None]


def _rows_with_intervals(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    cells = dict(_rows(metrics.items()))
    return [
        (name, f"{cell} ({cells[f'{name}_low']} to {cells[f'{name}_high']})" if f"{name}_low" in cells else cell)
        for name, cell in cells.items()
        if not name.endswith(("_low", "_high"))
    ]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    # As code, so that a label such as `<b>` or `*` shows as it was written.
    text = " ".join(str(getattr(value, "value", value)).splitlines()).replace("|", r"\|")
    return f"`` {text} ``" if "`" in text else f"`{text}`"
