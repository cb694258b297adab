"""Labels as people write them, to and from the numbers that a model learns."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from unicodedata import normalize

import numpy as np

from bert_hf.errors import InputError, closing_logger
from bert_hf.files.reading import Examples
from bert_hf.files.reading.cells import is_minus_one
from bert_hf.files.reading.names import hints_at_labels

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"

Cell = tuple[str, ...]  # the labels of one row, as written

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)")
_HALF_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_MOST_FRACTIONAL_CLASSES = 20  # half stars and codes such as 1.10 are classes; more of them are measurements
_FEWEST_ROWS_TO_JUDGE = 10  # in a smaller sample, any label may stand alone


@dataclass
class LabelColumn:
    """The distinct cells of a column of labels, in the order of their first rows."""

    counts: Counter[Cell]
    has_lists: bool
    place: Callable[[Cell], str]  # the file and row in which a cell first stands
    class_names: list[str] | None = None  # in the order of their ids, where the data declares its classes
    name: str = ""

    @classmethod
    def of(cls, examples: Examples) -> "LabelColumn":
        def place(cell: Cell) -> str:
            return examples.place(next(index for index, other in enumerate(_cells(examples)) if other == cell))

        if not len(examples.dataset):
            raise withheld_labels_error(examples.file_names[0])
        return cls(
            Counter(_cells(examples)), examples.has_label_lists, place, examples.class_names, examples.label_column
        )

    def separator(self) -> str | None:
        """What stands between several labels in one cell. A comma comes last, as it may be part of a label."""
        marks = "" if self.has_lists else "|;,"
        return next((mark for mark in marks if any(mark in cell[0] for cell in self.counts)), None)


@dataclass
class Labels:
    """What a model predicts. `names[i]` is the name of output i."""

    problem_type: str
    names: list[str]
    keep_apart: bool = False
    merges: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def fit(
        cls, examples: Examples, problem_type: str | None = None, keep_apart: bool = False, fewest: int = 2
    ) -> "Labels":
        return cls.of_column(LabelColumn.of(examples), problem_type, keep_apart, fewest)

    @classmethod
    def of_column(cls, column: LabelColumn, problem_type: str | None, keep_apart: bool, fewest: int = 2) -> "Labels":
        """`fewest` is how many classes the column must have."""
        if problem_type not in (None, SINGLE_LABEL, MULTI_LABEL, REGRESSION):
            raise InputError(f"--problem_type is {SINGLE_LABEL}, {MULTI_LABEL} or {REGRESSION}, not {problem_type}.")
        first_place = column.place(next(iter(column.counts)))
        if problem_type == REGRESSION:
            if len(set(numbers(column).values())) < 2:
                raise InputError(f"{first_place}: every row has this same target. Check --label_column_name.")
            return cls(REGRESSION, ["value"], keep_apart)

        labels = cls(problem_type or (MULTI_LABEL if column.has_lists else SINGLE_LABEL), [], keep_apart)
        if column.class_names:
            # The data lists these as different classes, so they stay apart however alike they are spelt.
            labels.keep_apart |= len(set(map(labels.key, column.class_names))) < len(column.class_names)
            labels.names = list(column.class_names)
            used = set().union(*labels.classes(column).values())
            _refuse_single_class(column, [labels.names[number] for number in used], fewest)
            return labels
        spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for cell, written in labels._split(column).items():
            for spelling in written:
                spellings[labels.key(spelling)][spelling] += column.counts[cell]
        for counts in spellings.values():
            commonest = min(counts, key=lambda spelling: (-counts[spelling], len(spelling), spelling))
            name = commonest if keep_apart else commonest.strip()
            labels.names.append(name)
            labels.merges += [
                f"The label {spelling!r} ({count:,} row{'s' * (count > 1)}) is read as {name!r}; "
                "--keep_labels_apart prevents this."
                for spelling, count in counts.items()
                if len(counts) > 1 and spelling != name
            ]
        labels.names.sort(key=_natural_order)
        _refuse_single_class(column, labels.names, fewest)
        _refuse_flags(column, labels.names)
        if problem_type is None and not column.has_lists:
            _refuse_unlikely_classes(column, labels.names)
            _refuse_ids(column, labels.names)
            _refuse_totals_and_units(column)
        return labels

    def with_new_ones(self, examples: Examples) -> "Labels":
        """For scoring on test rows. Data that has none of these labels is left for `encode` to refuse."""
        if self.problem_type == REGRESSION:
            return self
        written = {self.key(name): name for cell in self._split(LabelColumn.of(examples)).values() for name in cell}
        new = sorted(written[key].strip() for key in written.keys() - set(map(self.key, self.names)))
        if not new or len(new) == len(written):
            return self
        closing_logger.warning("The model lacks the test labels %s, so their rows count as wrong.", new[:10])
        return replace(self, names=[*self.names, *new])

    def encode(self, examples: Examples) -> np.ndarray:
        """int64 [n] class numbers, float32 [n, classes] of zeros and ones, or float32 [n] targets."""
        column = LabelColumn.of(examples)
        if self.problem_type == REGRESSION:
            targets = np.array(list(numbers(column).values()), np.float32)
        elif self.problem_type == SINGLE_LABEL:
            targets = np.array([number for (number,) in self.classes(column).values()], np.int64)
        else:
            targets = np.zeros((len(column.counts), len(self.names)), np.float32)
            for row, classes in enumerate(self.classes(column).values()):
                targets[row, list(classes)] = 1
        positions = {cell: position for position, cell in enumerate(column.counts)}
        return targets[[positions[cell] for cell in _cells(examples)]]

    def classes(self, column: LabelColumn) -> dict[Cell, set[int]]:
        """The numbers of the classes that each cell names."""
        known = {self.key(name): number for number, name in enumerate(self.names)}
        classes = {}
        for cell, written in self._split(column).items():
            if new := [spelling for spelling in written if self.key(spelling) not in known]:
                raise InputError(
                    f"{column.place(cell)}: the label {new[0]!r} is new. The model knows {self.names[:30]}"
                    f"{' and more' if self.names[30:] else ''}. Correct the row, or train with rows of this label."
                )
            classes[cell] = {known[self.key(spelling)] for spelling in written}
        return classes

    def are_numbered_in(self, spellings: Iterable[str]) -> bool:
        """Whether data with these labels gives each class by its number, as most data sets for stock models do."""
        keys = set(map(self.key, spellings))
        return keys <= set(map(str, range(len(self.names)))) and keys.isdisjoint(map(self.key, self.names))

    def key(self, spelling: str) -> str:
        """Equal for the spellings of one class: they differ by case, width, spaces or a full stop, or as 1 and 1.0."""
        if self.keep_apart:
            return spelling
        text = " ".join(spelling.translate(_HALF_WIDTH).lower().split())
        return re.sub(r"^([+-]?\d+)\.0+$|(?<=\w)\.$", r"\1", text)

    def _split(self, column: LabelColumn) -> dict[Cell, Cell]:
        """The labels in each cell."""
        if self.problem_type == SINGLE_LABEL:
            return {cell: (_only_label(column, cell),) for cell in column.counts}
        separator, known = column.separator(), set(map(self.key, self.names))
        return {
            cell: _parts(cell[0], separator) if separator and self.key(cell[0]) not in known else cell
            for cell in column.counts
        }


def are_withheld(examples: Examples, trained: Labels | None = None) -> bool:
    """Whether held-out examples have -1 in place of every label, as the test splits of benchmarks do.

    Pass the model's labels as `trained`: where -1 is one of its classes, such rows are real.
    """
    if not len(examples.dataset):  # the reader drops the -1 of a ClassLabel, which is never a class
        return True
    if trained and any(map(is_minus_one, trained.names)):
        return False
    return all(len(cell) == 1 and is_minus_one(cell[0]) for cell in _cells(examples))


def withheld_labels_error(name: object) -> InputError:
    return InputError(f"{name}: the labels are withheld (all are -1 or empty). Choose a split that has labels.")


def numbers(column: LabelColumn) -> dict[Cell, float]:
    """The value of each cell. Whether a comma marks decimals or thousands is settled by the column as a whole."""
    written = {cell: normalize("NFKC", _only_label(column, cell)).strip().replace("−", "-") for cell in column.counts}
    with_point = {cell: _number(text, ".", ",") for cell, text in written.items()}
    with_comma = {cell: _number(text, ",", ".") for cell, text in written.items()}
    readings = [
        {cell: value for cell, value in reading.items() if value is not None} for reading in (with_point, with_comma)
    ]
    best = max(readings, key=len)
    for cell, text in written.items():
        if cell not in best:
            raise InputError(
                f"{column.place(cell)}: the target {cell[0]!r} is not a finite number written like the others. "
                "Correct it, or empty the cell to skip the row."
            )
        if "," in text and len(readings[0]) == len(readings[1]):
            raise InputError(
                f"{column.place(cell)}: the target {cell[0]!r} may mean {with_comma[cell]} or {with_point[cell]}. "
                "Write the targets with a decimal point and no thousands mark."
            )
    return best


def _number(text: str, decimal: str, thousands: str) -> float | None:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|\d+|(?=[{decimal}]\d)"
    if not re.fullmatch(rf"[+-]?(?:{whole})(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?", text):
        return None
    value = float(re.sub(rf"[{thousands} '’]", "", text).replace(decimal, "."))
    return value if abs(value) <= float(np.finfo(np.float32).max) else None


def _cells(examples: Examples) -> Iterator[Cell]:
    for batch in examples.dataset.select_columns("label").with_format("arrow").iter(10_000):
        yield from map(tuple, batch["label"].to_pylist())


def _only_label(column: LabelColumn, cell: Cell) -> str:
    if len(cell) != 1:
        raise InputError(
            f"{column.place(cell)}: this row has {len(cell)} labels, {list(cell)}, where one is needed. "
            f"Correct it, or train with --problem_type {MULTI_LABEL}."
        )
    return cell[0]


def _parts(text: str, separator: str) -> Cell:
    return tuple(filter(None, map(str.strip, text.split(separator))))


def _natural_order(name: str) -> tuple[float, list[str], str]:
    """Numbers by value, then words by the alphabet, with `class 2` before `class 10`."""
    value = float(name) if _PLAIN_NUMBER.fullmatch(name.strip()) else float("inf")
    return value, [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.lower())], name


def _are_numbers(names: Iterable[str]) -> bool:
    return all(_number(name, ".", ",") is not None or _number(name, ",", ".") is not None for name in names)


def _refuse_single_class(column: LabelColumn, names: list[str], fewest: int) -> None:
    if len(names) < fewest:
        raise InputError(
            f"{column.place(next(iter(column.counts)))}: there is only one class or none, {names}, and a classifier "
            "needs two. Add rows of another class, or check --label_column_name."
        )


def _refuse_ids(column: LabelColumn, names: list[str]) -> None:
    rows = column.counts.total()
    # Words in a column that is called `label` or `intent` are classes, however few rows each has.
    are_words = hints_at_labels(column.name) and 2 * sum(bool(re.search(r"\d", name)) for name in names) < len(names)
    if len(names) >= _FEWEST_ROWS_TO_JUDGE and rows < 2 * len(names) and not are_words:
        raise InputError(
            f"{column.place(next(iter(column.counts)))}: {rows:,} rows have {len(names):,} different labels, such as "
            f"{names[:3]}, so these look like ids and not classes. Choose another column with --label_column_name"
            f"{f', pass --problem_type {REGRESSION} to predict a number' if _are_numbers(names) else ''}, "
            f"or pass --problem_type {SINGLE_LABEL} if they are classes with very few rows each."
        )


def _refuse_totals_and_units(column: LabelColumn) -> None:
    """Whatever language such a row is in, it shows as the only class of one row, and is spelt unlike the others."""
    single = [cell for cell, count in column.counts.items() if count == 1]
    if len(single) != 1 or column.counts.total() < _FEWEST_ROWS_TO_JUDGE:
        return
    [cell] = single
    if [other for other in column.counts if _are_numbers(other)] == single:
        sign = "the only number among words, as in a row of totals"
    elif [other for other in column.counts if re.fullmatch(r"\s*[(\[].*[)\]]\s*", other[0])] == single:
        sign = "the only one in brackets, as in a row of units"
    else:
        return
    raise InputError(
        f"{column.place(cell)}: the label {cell[0]!r} is {sign}. Delete the row, or pass --problem_type "
        f"{SINGLE_LABEL} if it is a class."
    )


def _refuse_flags(column: LabelColumn, names: list[str]) -> None:
    """[0, 1, 0] would be read as the two labels 0 and 1."""
    lengths = set(map(len, column.counts))
    are_flags = {name.removesuffix(".0") for name in names} in ({"0", "1"}, {"false", "true"})
    if are_flags and len(lengths) == 1 and min(lengths) > 1:
        cell = next(iter(column.counts))
        raise InputError(
            f"{column.place(cell)}: {list(cell)} has a flag for each class. List the labels that apply instead, "
            'such as ["joy", "pride"] or [0, 4], or give each class a column of its own.'
        )


def _refuse_unlikely_classes(column: LabelColumn, names: list[str]) -> None:
    """Measurements and joined labels would each become a class of their own: the user has to say that it is meant."""
    mend = f"or --problem_type {SINGLE_LABEL} if each is a class."
    if _are_numbers(names):
        if sum(bool(re.search(r"[.,]\d*[1-9]", name)) for name in names) > _MOST_FRACTIONAL_CLASSES:
            raise InputError(
                f"{column.place(next(iter(column.counts)))}: the labels are {len(names):,} different numbers with "
                f"decimals. Pass --problem_type {REGRESSION} to predict a number, {mend}"
            )
    elif separator := column.separator():
        alone = set(names)
        for cell in column.counts:
            parts = _parts(cell[0], separator)
            if len(parts) > 1 and alone.issuperset(parts):
                raise InputError(
                    f"{column.place(cell)}: {cell[0]!r} looks like several labels. "
                    f"Pass --problem_type {MULTI_LABEL} to split such cells, {mend}"
                )
