"""The Python interface: data in, model out."""

import difflib
import importlib
import inspect
import json
import logging
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from bert_hf.arguments import (
    ClassifyArguments,
    EvaluateArguments,
    FileArguments,
    InferenceArguments,
    ModelSize,
    PretrainArguments,
    ProblemType,
    RunArguments,
    SuggestArguments,
    TagArguments,
)
from bert_hf.convert.configs import head_of
from bert_hf.convert.padded import PaddedModel
from bert_hf.errors import InputError
from bert_hf.files.reading.cells import cell_text, plain_cell
from bert_hf.flags import check_value
from bert_hf.inference.predictor import AnswerOptions, Predictor, as_rows
from bert_hf.inference.scores import scored_split, shown
from bert_hf.keywords import errors_naming, with_keywords
from bert_hf.tasks.registry import giving_vectors, open_predictor

_FILE_NAME = re.compile(r"\S+\.(txt|csv|tsv|conllu?|jsonl?|ndjson|parquet|xlsx|md|gz|bz2|xz|zst)", re.IGNORECASE)


class TrainedModel:
    """What `pretrain`, `classify`, `tag` and `load` return.

    Attributes:
        model: The `PreTrainedModel`, in evaluation mode. For an ONNX export, its `InferenceSession`.
        tokenizer: Its tokenizer.
        metrics: The results of the run that trained it. Empty for a model from the Hub.
    """

    def __init__(self, predictor: Predictor, metrics: dict[str, Any]) -> None:
        self._predictor, self.metrics = predictor, metrics
        self.model, self.tokenizer = predictor.model, predictor.tokenizer
        if isinstance(self.model, PaddedModel):
            self.model = self.model.inner

    def __repr__(self) -> str:
        config, metrics = self._predictor.model.config, self.metrics
        parts = [type(self.model).__name__, f"{config.num_hidden_layers}x{config.hidden_size}"]
        if head_of(config) and config.problem_type != "regression":
            parts.append(f"{config.num_labels} labels {reprlib.repr(config.label_names)}")
        split = scored_split(metrics)
        names = (f"{split}_{name}" for name in ("rmse", "micro_f1", "f1", "accuracy", "mlm_accuracy"))
        if name := next((name for name in names if name in metrics), None):
            of_the_probe = " for its frozen encoder" * (metrics.get(f"{split}_model") == "probe")
            parts.append(f"{name} {shown(metrics, name)}{of_the_probe}")
        return f"TrainedModel({', '.join(parts)})"

    def predict(self, texts: Any, *, top_k: int | None = None, threshold: float | None = None, **flags: Any) -> Any:
        """Classifies or tags texts or, with a pretrained encoder, fills their masks.

        Args:
            texts: A text or a list of them; for a model of pairs, a tuple of two or a list of such tuples. Also a
                DataFrame, a Dataset, or a file's `pathlib.Path`. A string is always a text.
            top_k: Give lists of at most this many labels and scores, likeliest first.
            threshold: Give no label whose score is lower.
            **flags: For a table or a file: `text_column_names`, `column_names` and `encoding`.

        Returns:
            A dict with `prediction` and `score` for each text, in order; for a single text, that one dict. Both are
            None for an empty text.

        Example:
            >>> model.predict(["A fine film."])
            [{'prediction': 'positive', 'score': 0.98}]
        """
        # Setting a logger's level visits every logger of the process, which takes as long as a small model's answer.
        has_remarks = self._predictor.is_unchecked or not isinstance(texts, str | list | tuple)
        with _for_python() if has_remarks else errors_naming(keywords=True):
            rows, is_single = _answers(self._predictor, texts, AnswerOptions(top_k, threshold), flags)
        return rows[0] if is_single else rows

    @property
    def labels(self) -> list[str]:
        """A classifier's or a tagger's, in the order of its outputs."""
        config = self._predictor.model.config
        return config.label_names if head_of(config) and config.problem_type != "regression" else []

    def predict_proba(self, texts: Any, **flags: Any) -> np.ndarray:
        """A classifier's probabilities, [texts, labels], in the order of `labels`. It takes what `predict` does.

        A single text gives a single row, [labels]. An empty text's row is NaN.

        Example:
            >>> model.predict_proba(["A fine film."])
            array([[0.02, 0.98]])
        """
        return self._vectors(texts, "probabilities", flags)

    def embed(self, texts: Any, **flags: Any) -> np.ndarray:
        """What a classifier's head reads, [texts, features]; of a pretrained encoder, what a new head would.

        By default that is the mean states of the last four layers. Otherwise it is like `predict_proba`.
        """
        return self._vectors(texts, "features", flags)

    def _vectors(self, texts: Any, kind: Any, flags: dict[str, Any]) -> np.ndarray:
        with _for_python():
            predictor = giving_vectors(self._predictor, kind)
            rows, is_single = _answers(predictor, texts, AnswerOptions(vectors=kind), flags)
        width = predictor.model.classifier.in_features if kind == "features" else len(self.labels)
        found = np.full((len(rows), width), np.nan, np.float32 if kind == "features" else np.float64)
        for place, row in enumerate(rows):
            found[place] = row["prediction"]  # None leaves NaN
        return found[0] if is_single else found

    def evaluate(self, data: Any, **flags: Any) -> dict[str, float]:
        """Scores the model on held-out data: a classifier on labelled texts, an encoder by its MLM loss.

        Args:
            data: In any form that `classify` or `pretrain` takes.
            **flags: The flags of `bert-hf evaluate` for files and columns, and `output_dir` for its reports.

        Example:
            >>> model.evaluate(test_frame)["test_accuracy"]
            0.91
        """
        with _for_python():
            if of_loading := flags.keys() & {"model_name_or_path", "dtype", "use_cpu"}:
                raise InputError(f"{of_loading.pop()} belongs to bert_hf.load.")
            arguments = _arguments(EvaluateArguments, flags, test_file=data)
            return self._predictor.evaluate(arguments.split_source(arguments.test_file, "test"), arguments)


def _answers(
    predictor: Predictor, texts: Any, options: AnswerOptions, flags: dict[str, Any]
) -> tuple[list[dict], bool]:
    """For anything that `predict` takes; and whether that was a single text."""
    is_pair = isinstance(texts, tuple) and predictor.column_count(texts) == 2 and isinstance(texts[0], str)
    is_many = isinstance(texts, Iterable | os.PathLike) or _is_table(texts)
    is_one_row = _is_mapping(texts) and isinstance(texts.get("text"), str)
    is_single = is_pair or is_one_row or isinstance(texts, str | bytes) or not is_many
    if not is_single and (_is_table(texts) or _is_mapping(texts) or isinstance(texts, os.PathLike)):
        arguments = _arguments(FileArguments, flags)
        answered = predictor.answer_table(arguments.source(_data(texts)), arguments.text_column_names, options)
    elif flags:
        raise InputError(f"{next(iter(flags))} applies to a table or a file, and these are plain texts.")
    else:
        answered = predictor.answer_texts([texts] if is_single else texts, options)
    return [row for _, answers in answered for row in as_rows(answers)], is_single


def _describing[**P, R](kind: type) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Adds each named keyword to the function's docstring, in the words of its flag, so that those stand once."""
    descriptions = {field.name: field.metadata.get("help", "") for field in fields(kind)}

    def describe(function: Callable[P, R]) -> Callable[P, R]:
        names = [name for name in inspect.signature(function).parameters if descriptions.get(name)]
        lines = "".join(f"    {name}: {with_keywords(descriptions[name])}\n" for name in names)
        function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("    callbacks:", f"{lines}    callbacks:")
        return function

    return describe


@_describing(PretrainArguments)
def pretrain(
    data: Any = None,
    *,
    output_dir: str | os.PathLike | None = None,
    model_name_or_path: str | os.PathLike | None = None,
    recipe: str | os.PathLike | None = None,
    model_size: ModelSize | None = None,
    vocab_size: int | None = None,
    validation_file: Any = None,
    max_seq_length: int | None = None,
    max_minutes: float | None = None,
    num_train_epochs: float | None = None,
    learning_rate: float | None = None,
    per_device_train_batch_size: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    callbacks: list | None = None,
    **flags: Any,
) -> TrainedModel:
    """Trains a tokenizer and pretrains an encoder. The same call again resumes an unfinished run.

    `output_dir` is needed. A keyword that is left at None is chosen for the run.

    Args:
        data: A path, a list of texts, a DataFrame or a Dataset. In a list, each text is a document.
        callbacks: `TrainerCallback`s.
        **flags: Any other flag of `bert-hf pretrain`, or field of `TrainingArguments`.

    Example:
        >>> encoder = bert_hf.pretrain(texts, output_dir="out", max_minutes=10)
        >>> encoder.predict("This film is [MASK].")
    """
    return _train("pretrain", PretrainArguments, **locals())


@_describing(ClassifyArguments)
def classify(
    data: Any = None,
    *,
    output_dir: str | os.PathLike | None = None,
    model_name_or_path: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    class_names: Sequence[str] | Mapping[str, str] | None = None,
    text_column_names: str | list[str] | None = None,
    label_column_name: str | None = None,
    test_file: Any = None,
    unlabelled_file: Any = None,
    problem_type: ProblemType | None = None,
    validation_file: Any = None,
    max_seq_length: int | None = None,
    max_minutes: float | None = None,
    num_train_epochs: float | None = None,
    learning_rate: float | None = None,
    per_device_train_batch_size: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    callbacks: list | None = None,
    **flags: Any,
) -> TrainedModel:
    """Trains a text classifier. The same call again resumes an unfinished run.

    `output_dir` is needed. A keyword that is left at None is chosen for the run.

    Args:
        data: A path, a DataFrame, a Dataset, a dict of columns, or a list of dicts or of (text, label) tuples.
            `validation_file` and `test_file` take the same.
        callbacks: `TrainerCallback`s, such as `EarlyStoppingCallback`.
        **flags: Any other flag of `bert-hf classify`, or field of `TrainingArguments`.

    Example:
        >>> model = bert_hf.classify(frame, output_dir="classifier")
        >>> model.metrics["eval_accuracy"]
    """
    return _train("classify", ClassifyArguments, **locals())


@_describing(TagArguments)
def tag(
    data: Any = None,
    *,
    output_dir: str | os.PathLike | None = None,
    model_name_or_path: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    text_column_names: str | list[str] | None = None,
    label_column_name: str | None = None,
    test_file: Any = None,
    tag_names: list[str] | None = None,
    validation_file: Any = None,
    max_seq_length: int | None = None,
    max_minutes: float | None = None,
    num_train_epochs: float | None = None,
    learning_rate: float | None = None,
    per_device_train_batch_size: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    callbacks: list | None = None,
    **flags: Any,
) -> TrainedModel:
    """Fine-tunes a tagger of words. The same call again resumes an unfinished run.

    `output_dir` is needed. A keyword that is left at None is chosen for the run.

    Args:
        data: A path, a DataFrame, a Dataset, a DatasetDict, or a list of dicts, (words, tags) or (text, spans).
            `validation_file` and `test_file` take the same.
        callbacks: `TrainerCallback`s, such as `EarlyStoppingCallback`.
        **flags: Any other flag of `bert-hf tag`, or field of `TrainingArguments`.

    Example:
        >>> model = bert_hf.tag("train.conll", output_dir="tagger")
        >>> model.predict("Ada lives in Kano.")["prediction"]
    """
    return _train("tag", TagArguments, **locals())


def suggest(
    sheet: Any,
    *,
    count: int = 100,
    class_names: Sequence[str] | Mapping[str, str] | None = None,
    model_name_or_path: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    **flags: Any,
) -> Any:
    """The rows of a sheet that are best labelled next.

    Args:
        sheet: Texts, in any form that `classify` takes. Rows whose label is empty have none yet.
        count: How many rows to give.
        class_names: Classes as NAME or NAME=DESCRIPTION, or a dict of those. They give guesses from the start.
        model_name_or_path: The encoder, or several to choose among. By default a small one.
        **flags: Any other flag of `bert-hf suggest`, but for `output_file`.

    Returns:
        A DataFrame with the sheet's columns and its index, or a file's row numbers. It adds `suggested_label`, its
        `score`, and `picked`, which is "random" or "chosen". Its `attrs` has the round's figures.

    Example:
        >>> todo = bert_hf.suggest(sheet, count=50)
        >>> sheet.loc[todo.index, "label"] = your_labels
    """
    import pandas

    from bert_hf.commands.suggest import Sheet, next_round

    with _for_python():
        if "output_file" in flags:
            raise InputError("This function returns the rows. Save them with to_excel, or use `bert-hf suggest`.")
        flags |= {"count": count, "class_names": class_names, "model_name_or_path": model_name_or_path}
        data = _data(sheet, has_labels=True)
        arguments = _arguments(SuggestArguments, flags, train_file=data)
        found = next_round(arguments, Sheet(arguments))
    todo = pandas.DataFrame(found.cells, found.numbers)
    if isinstance(data, pandas.DataFrame):  # its own rows keep their types
        own = data.iloc[np.array(found.numbers) - 1]
        todo = own.assign(**dict.fromkeys(list(found.cells)[len(data.columns) :]))
    todo = todo.assign(**found.added)
    todo.attrs = found.report
    return todo


def load(model_name_or_path: str | os.PathLike, *, dtype: str = "float32", use_cpu: bool = False) -> TrainedModel:
    """Opens a trained model.

    Args:
        model_name_or_path: A folder, or a name on the Hub.
        dtype: "bfloat16" or "float16" is faster where the device has it, and less exact. So is "int8", on the CPU.
        use_cpu: Stay on the CPU even if there is a GPU.

    Example:
        >>> bert_hf.load("classifier").predict("A fine film.")
    """
    with _for_python():
        name = os.path.expanduser(model_name_or_path)  # noqa: PTH111 (a Path would respell a Hub name on Windows)
        flags = {"model_name_or_path": name, "dtype": str(dtype).removeprefix("torch."), "use_cpu": use_cpu}
        results = Path(name, "all_results.json")
        metrics = json.loads(results.read_bytes()) if results.is_file() else {}
        return TrainedModel(open_predictor(_arguments(InferenceArguments, flags)), metrics)


def _train(
    job: str, kind: type, data: Any, callbacks: list | None, flags: dict[str, Any], **named: Any
) -> TrainedModel:
    """Takes a public function's own arguments, as they are."""
    command = getattr(importlib.import_module(f"bert_hf.commands.{job}"), job)  # `load` does not pay for Trainer
    flags = flags | {name: value for name, value in named.items() if value is not None}
    with _for_python():
        if data is not None and "train_file" in flags:
            raise InputError("Give the data either as the first argument or as train_file.")
        arguments = _arguments(kind, flags, **({} if data is None else {"train_file": data}))
        if not arguments.output_dir:
            raise InputError("Say where the model should go, with --output_dir.")
        command(arguments, callbacks)
        return load(arguments.output_dir, use_cpu=bool(arguments.training.get("use_cpu")))


def _arguments(kind: type, flags: dict[str, Any], **data: Any) -> Any:
    """The dataclass of a command. Keywords that are not its own go to Trainer, if it trains."""
    own = {field.name: field for field in fields(kind) if field.name != "training"}
    trainers: set[str] = set()
    if issubclass(kind, RunArguments):
        from transformers import TrainingArguments

        trainers = {field.name for field in fields(TrainingArguments)} - own.keys()
    values: dict[str, Any] = {}
    for name, value in (flags | data).items():
        if name not in own and name not in trainers:
            matches = difflib.get_close_matches(name, [*own, *trainers], 1)
            raise InputError(
                f"{name} is not a keyword of this function{f'; did you mean {matches[0]}' if matches else ''}."
            )
        if name.endswith("_file"):
            values[name] = _data(value, has_labels=name != "unlabelled_file")
        elif name in trainers:
            values.setdefault("training", {})[name] = value
        else:
            values[name] = _flag_value(name, value)
            check_value(own[name], values[name])
    return kind(**values)


def _flag_value(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and name in ("config_overrides", "class_weights"):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, Mapping) and name == "class_names":
        return [f"{cell_text(key)}={item or ''}" for key, item in value.items()]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _data(given: Any, has_labels: bool = False) -> Any:
    """What the reader takes: names of files, a DataFrame, or a data set."""
    if given is None or isinstance(given, str | os.PathLike) or _is_table(given):
        return given
    import pandas

    if _is_mapping(given):
        lengths = {name: len(cells) for name, cells in given.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"The columns differ in length: {lengths}. Give each a cell for every row.")
        return pandas.DataFrame(
            {name: pandas.Series(plain_cell(list(cells)), dtype=object) for name, cells in given.items()}
        )
    items = list(map(plain_cell, given))
    if not items:
        raise InputError("The data is an empty list.")
    if all(map(_names_a_file, items)):
        return items
    widths = [0 if _is_mapping(item) else len(item) if isinstance(item, list) else 1 for item in items]
    if len(set(widths)) > 1:
        odd = next(number for number, width in enumerate(widths, 1) if width != widths[0])
        raise InputError(f"Item {odd} of the data has another form than the first. Give every item the same parts.")
    layouts = {
        0: None,
        1: ["text"],
        2: ["text", "label" if has_labels else "text_pair"],
        3: ["text", "text_pair", "label"],
    }
    if widths[0] not in layouts:
        raise InputError("Each item must be a text, a dict, (text, label) or (text, text_pair, label).")
    rows = [item if isinstance(item, list | Mapping) else [item] for item in items]
    return pandas.DataFrame(rows, columns=layouts[widths[0]], dtype=object)


def _names_a_file(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return bool(_FILE_NAME.fullmatch(item)) or os.path.isfile(item)  # noqa: PTH113 (Path raises on a long text)


def _is_table(data: Any) -> bool:
    """A DataFrame, a Dataset or a DatasetDict."""
    return hasattr(data, "columns") or hasattr(data, "column_names")


def _is_mapping(data: Any) -> bool:
    return isinstance(data, Mapping) and not _is_table(data)


class _KeywordFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return with_keywords(super().format(record))


@contextmanager
def _for_python() -> Iterator[None]:
    """Errors name keywords, and a caller who has not set up logging sees what a run reads and chooses."""
    logger = logging.getLogger("bert_hf")
    level, handler = logger.level, logging.StreamHandler()
    handler.setFormatter(_KeywordFormatter())
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(level or (logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING))
    try:
        with errors_naming(keywords=True):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
