"""`bert-hf inspect`: what a run would read from the data, found without caching it or importing torch."""

from collections import Counter
from typing import Any

from bert_hf.arguments import InspectArguments
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, open_table
from bert_hf.files.reading.class_layouts import find_class_layout
from bert_hf.files.reading.columns import NoLabelColumn, find_text_columns
from bert_hf.files.reading.corpus import CorpusReader
from bert_hf.files.reading.examples import ExampleReader
from bert_hf.files.reading.tables import is_plain_text
from bert_hf.files.reading.tagged import TaggedReader, looks_tagged
from bert_hf.tasks.classification.labels import REGRESSION, Cell, LabelColumn, Labels, numbers, withheld_labels_error

_SHOWN_ROWS = 5
_SHOWN_CHARACTERS = 200


def inspect(arguments: InspectArguments) -> dict[str, Any]:
    """Describes labelled rows as `classify` or `tag` would read them, and anything else as `pretrain` would."""
    source = arguments.training_source()
    names = arguments.text_column_names or []
    if looks_tagged(source, arguments.label_column_name):
        return _describe_tagged(TaggedReader(source, names[0] if names else None, arguments.label_column_name))
    needs_labels = arguments.label_column_name or arguments.problem_type
    if not needs_labels and any(is_plain_text(source, origin) for origin in source.origins()):
        return _describe_text_files(source, names, arguments)
    try:
        reader = ExampleReader(source, names, arguments.label_column_name)
    except NoLabelColumn as error:
        if needs_labels:
            raise
        table = open_table(source, names)
        names = find_text_columns(table, names, count=1)
        columns = {"columns": table.columns, "text_columns": names, "label_column": None, "note": str(error)}
        return columns | _describe_corpus(source, names)
    return _describe_examples(reader, arguments)


def _describe_text_files(source: Source, names: list[str], arguments: InspectArguments) -> dict[str, Any]:
    """Where their paths name classes they may be meant for either command, so both readings are given."""
    corpus = _describe_corpus(source, names)
    try:
        if find_class_layout(source):
            return _describe_examples(ExampleReader(source, names, None), arguments) | {"as_corpus": corpus}
    except InputError as error:
        return corpus | {"note": f"`classify` would refuse this. {error}"}
    return corpus


def _describe_corpus(source: Source, names: list[str]) -> dict[str, Any]:
    reader = CorpusReader(source, names[0] if names else None)
    totals = dict.fromkeys(("rows", "documents", "pairs", "characters"), 0)
    first_rows: list[dict[str, Any]] = []
    for batch in reader.batches():
        totals["rows"] += len(batch["text"])
        totals["documents"] = batch["document"][-1] + 1
        totals["pairs"] += sum(batch["follows"])
        totals["characters"] += sum(map(len, batch["text"]))
        shown = zip(batch["text"][: _SHOWN_ROWS - len(first_rows)], batch["document"], strict=False)
        first_rows += [{"text": _shortened(text), "document": document} for text, document in shown]
    return {**totals, **reader.details(), "first_rows": first_rows}


def _describe_tagged(reader: TaggedReader) -> dict[str, Any]:
    rows, counts = 0, Counter[str]()
    first_rows: list[str] = []
    for batch in reader.batches():
        rows += len(batch["tags"])
        counts.update(tag for tags in batch["tags"] for tag in tags)
        shown = zip(batch["words"][: _SHOWN_ROWS - len(first_rows)], batch["tags"], strict=False)
        first_rows += [_shortened(" ".join(map("/".join, zip(*row, strict=True)))) for row in shown]
    found = {"rows": rows, "words": counts.total(), "tag_counts": dict(counts.most_common())}
    return found | {"skipped": dict(+reader.skipped), "notes": reader.learnt["notes"], "first_rows": first_rows}


def _describe_examples(reader: ExampleReader, arguments: InspectArguments) -> dict[str, Any]:
    counts: Counter[Cell] = Counter()
    places: dict[Cell, str] = {}
    first_rows: list[tuple[list[str], Cell]] = []
    for file, (*texts, written, number) in reader.rows():
        cell = tuple(written)
        counts[cell] += 1
        places.setdefault(cell, f"{file}, row {number}")
        if len(first_rows) < _SHOWN_ROWS:
            first_rows.append((texts, cell))
    if not counts:
        raise withheld_labels_error(reader.source)
    column = LabelColumn(
        counts, reader.learnt["has_label_lists"], places.__getitem__, reader.class_names, reader.label_column
    )
    labels = Labels.of_column(column, arguments.problem_type, arguments.keep_labels_apart)

    read_as: dict[Cell, Any]
    if labels.problem_type == REGRESSION:
        read_as = numbers(column)
        mean = sum(read_as[cell] * count for cell, count in counts.items()) / counts.total()
        summary: dict[str, Any] = {
            "targets": {"min": min(read_as.values()), "mean": mean, "max": max(read_as.values())}
        }
    else:
        read_as = {cell: [labels.names[i] for i in sorted(classes)] for cell, classes in labels.classes(column).items()}
        label_counts = Counter(name for cell in counts.elements() for name in read_as[cell])
        summary = {"label_counts": {name: label_counts[name] for name in labels.names}, "merges": labels.merges}
    return {
        "rows": counts.total(),
        "columns": reader.table.columns,
        "text_columns": reader.text_columns,
        "label_column": reader.label_column,
        "problem_type": labels.problem_type,
        **summary,
        "skipped": dict(+reader.skipped),
        "first_rows": [
            dict(zip(reader.schema.names, [*map(_shortened, texts), read_as[cell]], strict=False))
            for texts, cell in first_rows
        ],
    }


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
