"""Laying a batch's samples out in rows, so that next to no padding is computed.

A packed batch has
    input_ids, position_ids, token_type_ids   [rows, width]; positions restart at each sample
    sample_ids                                [rows, width]; 0 is padding. Absent when every sample fills a row
    boundaries                                for wide rows: where each sample or stretch of padding starts, flat
    owner_ids                                 [rows, width], where samples are read in windows: each token's sample,
                                              from 1. `sample_ids` then numbers the windows
    starts, lengths, next_sentence_label      [samples]; `starts` index the flattened rows
    whole_ids                                 [samples, any width], for a word path: the uncut texts, padded with -1
    target_positions                          [targets], for labels that belong to tokens: their flat positions
    labels                                    a classifier's, [samples]; or [1, targets], padded with IGNORED
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bert_hf.data.ragged import IGNORED, Samples, padded, positions_in, starts_of
from bert_hf.model.windows import window_count, window_span
from bert_hf.model.word_path import MOST_TOKENS

Batch = dict[str, np.ndarray]
# anywhere: rows that any device reads well
# cpu: the same, but long samples stand in a single row
# gpu: rows of 128 tokens or more, as wide as the batch needs
# graphs: one width for a whole run, and some empty rows, so that a handful of CUDA graphs covers it
# padded: a sample a row with an attention mask, for encoders that cannot keep packed samples apart
Layout = Literal["anywhere", "cpu", "gpu", "graphs", "padded"]
_WIDE = 256  # up to this width, a dense mask is the quickest way to keep samples apart


def round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple) * multiple)


def place(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Best fit, longest first: each sample's offset in the flattened rows, and the number of rows."""
    sizes, starts, rows = lengths.tolist(), [0] * len(lengths), 0
    free_offsets: dict[int, list[int]] = defaultdict(list)  # by the room that is left after them
    rooms = 0  # bit n is set while some row has exactly n places left
    for index in np.argsort(-lengths, kind="stable").tolist():
        size = sizes[index]
        if fitting := rooms >> size:
            room = size + (fitting & -fitting).bit_length() - 1
            start = free_offsets[room].pop()
            if not free_offsets[room]:
                rooms ^= 1 << room
        else:
            start, room, rows = rows * width, width, rows + 1
        starts[index] = start
        free_offsets[room - size].append(start + size)
        rooms |= 1 << room - size
    return np.array(starts), rows


def split_into_windows(samples: Samples, window: int) -> tuple[Samples, np.ndarray]:
    """A sample for each window, and how many windows each of the given samples has."""
    tokens = (samples.lengths.astype(np.int64) - 2).clip(min=0)
    counts = window_count(tokens, window)
    starts, tokens = starts_of(samples.lengths).repeat(counts), tokens.repeat(counts)
    before, sizes = window_span(positions_in(counts), tokens, counts.repeat(counts))
    lengths = np.minimum(sizes + 2, samples.lengths.repeat(counts))
    places = positions_in(lengths)
    before, sizes, tokens, starts = (values.repeat(lengths) for values in (before, sizes, tokens, starts))
    sources = starts + np.where(places > sizes, tokens + 1, (before + places) * (places > 0))
    return Samples(samples.input_ids[sources], lengths, labels=samples.labels), counts


@dataclass(frozen=True)
class Packer:
    pad_id: int
    longest: int
    layout: Layout = "cpu"
    target_share: float = 0.15
    spread: float = 0.0  # the standard deviation of the data's lengths

    def __call__(self, samples: Samples) -> Batch:
        if samples.whole:
            width = min(int(samples.whole.lengths.max()), MOST_TOKENS)
            width = 1 << (max(width, self.longest) - 1).bit_length() if self.layout == "graphs" else width
            return self(replace(samples, whole=None)) | {"whole_ids": padded(samples.whole, width)}
        if samples.window is None:
            return self._pack(samples, len(samples.lengths))
        windows, counts = split_into_windows(samples, samples.window)
        # No shape may hang on the number of windows, or a GPU would need a graph for each.
        most = len(counts) * int(window_count(np.array(self.longest - 2), samples.window))
        packer, owners = replace(self, longest=min(self.longest, samples.window)), np.arange(len(counts)) + 1
        batch, firsts = packer._pack(windows, most, owners.repeat(counts)), starts_of(counts)
        return batch | {"starts": batch["starts"][firsts], "lengths": np.add.reduceat(batch["lengths"], firsts)}

    def _pack(self, samples: Samples, most_samples: int, owners: np.ndarray | None = None) -> Batch:
        lengths = samples.lengths.astype(np.int64)
        starts, rows, width = self._places(lengths, len(lengths) if owners is None else int(owners[-1]))
        positions = positions_in(lengths)
        slots = starts.repeat(lengths) + positions

        def lay_out(values: np.ndarray | int, padding: int = 0) -> np.ndarray:
            grid = np.full(rows * width, padding, np.int64)
            grid[slots] = values
            return grid.reshape(rows, width)

        batch = {"input_ids": lay_out(samples.input_ids, self.pad_id), "starts": starts, "lengths": lengths}
        if samples.first_lengths is not None:
            batch["token_type_ids"] = lay_out(positions >= samples.first_lengths.repeat(lengths))
        if owners is not None:
            batch["owner_ids"] = lay_out(owners.repeat(lengths))
        if samples.labels is not None:
            batch["labels"] = samples.labels
        if samples.next_sentence_labels is not None:
            batch["next_sentence_label"] = samples.next_sentence_labels
        if samples.targets is not None:
            where = np.flatnonzero(samples.targets != IGNORED)
            # Spare places point at different tokens: one shared token would serialise the gradient's atomic adds.
            batch["target_positions"] = np.arange(self._target_places(len(where), rows * width)) % (rows * width)
            # One row, so that Trainer, which takes the first dimension for samples, cuts none off in evaluation.
            batch["labels"] = np.full((1, len(batch["target_positions"])), IGNORED)
            batch["target_positions"][: len(where)] = slots[where]
            batch["labels"][0, : len(where)] = samples.targets[where]
        if self.layout == "padded":
            return batch | {"attention_mask": lay_out(1)}

        batch["position_ids"] = lay_out(positions)
        if lengths.min() < width:
            batch["sample_ids"] = lay_out(np.arange(1, len(lengths) + 1).repeat(lengths))
        if (width if self.layout == "graphs" else lengths.max()) > _WIDE:
            edges = np.union1d(starts + lengths, np.arange(rows + 1) * width)
            batch["boundaries"] = np.pad(edges, (0, most_samples + rows + 1 - len(edges)), "edge")
        return batch

    def _places(self, lengths: np.ndarray, texts: int) -> tuple[np.ndarray, int, int]:
        """Each sample's offset, the rows, and their width. There are fewer `texts` than samples that are windows."""
        longest = int(lengths.max())
        if self.layout == "padded":
            return np.arange(len(lengths)) * longest, len(lengths), longest
        if self.layout == "gpu":
            width = min(round_up(self.longest, 8), max(128, 1 << (longest - 1).bit_length()))
            width = round_up(128, width)
            return *place(lengths, width), width
        if self.layout == "graphs":
            width = round_up(128, round_up(self.longest, 8))
            starts, rows = place(lengths, width)
            # Rows come in steps of their own standard deviation, so about six counts cover nearly all batches.
            return starts, round_up(rows, max(1, math.ceil(self.spread * texts**0.5 / width))), width
        if longest > _WIDE and self.layout == "cpu":  # they are attended to one by one, so they need no gaps
            return starts_of(lengths), 1, round_up(lengths.sum(), 64)
        # Wider rows leave fewer gaps, and cost more attention: about a 2,000th of a token's work for each column.
        widths = {round_up(longest, 8) * factor for factor in (1, 2, 3)}
        if lengths.min() > 0.8 * longest:  # as in inference, which sorts by length: a row for each leaves no gaps
            widths.add(longest)
        layouts = [(*place(lengths, width), width) for width in sorted(widths)]
        return min(layouts, key=lambda layout: layout[1] * layout[2] * (2000 + layout[2]))

    def _target_places(self, targets: int, tokens: int) -> int:
        if self.layout != "graphs":
            return round_up(max(targets, 1), 16)
        # A function of the rows alone, but for the rare batch that draws more: targets are never cut to fit.
        expected = (self.target_share or 1) * tokens  # where nothing is masked, each token has a label
        places = round_up(expected + 2 * expected**0.5, 32)
        while places < targets:
            places = round_up(places * 1.25, 32)
        return places
