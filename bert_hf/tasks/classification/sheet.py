"""A sheet of texts of which some have labels, read together with the files of earlier rounds of `suggest`."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bert_hf.arguments import SuggestArguments
from bert_hf.data.splits import ids_of, text_ids
from bert_hf.errors import InputError
from bert_hf.files.reading import Table, cell_text, find_text_columns, open_table, read_examples
from bert_hf.files.reading.columns import joined_names, label_columns_by_name
from bert_hf.files.reading.examples import NoLabelledRows
from bert_hf.files.reading.names import name_key
from bert_hf.tasks.classification.class_names import class_texts, given_names, with_given_names
from bert_hf.tasks.classification.labels import REGRESSION, SINGLE_LABEL, Labels


class Sheet:
    """Each distinct text once, in the order of their first rows.

    Attributes:
        ids: Their `text_ids`.
        labelled: The texts that have labels, as indices. Those labels are the `targets`.
    """

    def __init__(self, arguments: SuggestArguments) -> None:
        source, named = arguments.training_source(), arguments.text_column_names
        self.table = open_table(source, [*(named or ()), *filter(None, [arguments.label_column_name])])
        self.text_columns = find_text_columns(self.table, named, label_column=arguments.label_column_name)
        self.label_columns = label_columns_by_name(self.table, arguments.label_column_name, self.text_columns)

        self._texts: list[list[str]] = []
        self._rows = []  # the shard, the row's number there, and its cells
        for shard in self.table.shards:
            at = [shard.position(column, "--text_column_names") for column in self.text_columns]
            for number, cells in shard.accepted_rows(Counter(), ()):
                if all(texts := [cell_text(cells[position]) for position in at]):
                    self._texts.append(texts)
                    self._rows.append((shard, number, cells))
        if not self._texts:
            raise InputError(f"{source}: no row has a text in {self.text_columns}.")
        ids = ids_of(list(zip(*self._texts, strict=True)))
        self._firsts = np.sort(np.unique(ids, return_index=True)[1])
        self.ids = ids[self._firsts]
        self._read_labels(arguments)

    def _read_labels(self, arguments: SuggestArguments) -> None:
        given, examples = given_names(arguments.class_names), None
        if arguments.problem_type == REGRESSION:
            raise InputError("`suggest` chooses rows for classes. For a regression, label rows at random.")
        self.labels = Labels(arguments.problem_type or SINGLE_LABEL, list(given), arguments.keep_labels_apart)
        self.labelled, self.targets = np.zeros(0, int), np.zeros(0, int)
        if any(shard.find(self.label_columns[0]) is not None for shard in self.table.shards):
            with suppress(NoLabelledRows):
                examples = read_examples(
                    arguments.training_source(), self.text_columns, joined_names(self.label_columns)
                )
        if examples and len(examples.dataset):
            found = Labels.fit(examples, arguments.problem_type, arguments.keep_labels_apart, fewest=1)
            self.labels = with_given_names(found, given)
            _, self.labelled, rows = np.intersect1d(
                self.ids, text_ids(examples.dataset, examples.fingerprint), return_indices=True
            )
            self.targets = self.labels.encode(examples)[rows]
        self.class_texts = class_texts(self.labels, given) if len(self.text_columns) == 1 else []

    def texts(self, indices: np.ndarray) -> list[list[str]]:
        """One column, or two for pairs."""
        return list(map(list, zip(*(self._texts[first] for first in self._firsts[indices]), strict=True)))

    def rows(self, indices: np.ndarray) -> tuple[list[int], dict[str, list[Any]]]:
        """Each text's number in its file, and its row with every column of the sheet and one for the labels."""
        rows = [self._rows[first] for first in self._firsts[indices]]
        known = Table([replace(shard, columns=shard.own_columns) for shard in self.table.shards]).columns
        missing = [column for column in self.label_columns if name_key(column) not in map(name_key, known)]
        return [number for _, number, _ in rows], {
            column: [None if (at := shard.find(column)) is None else cells[at] for shard, _, cells in rows]
            for column in [*known, *missing]
        }
