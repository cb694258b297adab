"""A corpus as token ids: each line is one segment, or several if it is too long."""

from itertools import pairwise

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from bert_hf.data.long_lines import in_groups
from bert_hf.data.ragged import RaggedColumn, flatten, positions_in, starts_of, to_arrow
from bert_hf.data.randomness import draw, scramble
from bert_hf.files.cache import cached_map, digest


class Segments:
    """`tokens` holds no special tokens. With `mark_words`, a piece that continues a word is stored as ~id (negative).

    `corpus` has the columns text, document and follows. `longest` None leaves lines whole. Where `joined` is true, a
    line carries on the one before it, after a space, and the two are cut into segments as one.
    """

    def __init__(
        self,
        corpus: datasets.Dataset,
        fingerprint: str,
        backend: Tokenizer,
        longest: int | None,
        mark_words: bool = False,
        joined: np.ndarray | None = None,
    ) -> None:
        def tokenize(lines: pa.Table) -> pa.Table:
            texts = lines["text"].to_pylist()
            if joined is not None:
                firsts = np.union1d(0, np.flatnonzero(~joined[lines["line"].to_numpy()]))
                texts = [" ".join(texts[first:end]) for first, end in pairwise([*firsts, len(texts)])]
                lines = lines.select(["line"]).take(firsts)
            ids, line_lengths = _encode(backend, texts, mark_words)
            size = longest or max(1, line_lengths.max())
            counts = -(-line_lengths // size)
            line, piece = np.arange(len(lines)).repeat(counts), positions_in(counts)
            lengths = (line_lengths[line] - piece * size).clip(max=size)
            content = draw(scramble(ids.astype(np.uint64)), positions_in(lengths))
            return pa.table(
                {
                    "tokens": to_arrow(ids, lengths),
                    "line": lines["line"].to_numpy()[line],
                    "content": np.add.reduceat(content, starts_of(lengths)) if len(ids) else content,
                }
            )

        self.key = digest(fingerprint, backend.to_str(), longest, mark_words, joined is not None and joined.tobytes())
        numbered = corpus.data.table.select(["text"]).append_column("line", pa.array(np.arange(len(corpus))))
        table = cached_map(datasets.Dataset(numbered, fingerprint=self.key), tokenize, self.key, "Tokenizing")
        self.tokens = RaggedColumn(table["tokens"])
        self.lines = table["line"].to_numpy()  # the corpus row that each segment came from
        self.contents = table["content"].to_numpy()  # equal for segments with equal tokens
        self.documents = corpus.data.column("document").to_numpy()[self.lines]
        # A line with no tokens leaves a gap in `lines`, and so breaks the chain of pairs.
        step = np.diff(self.lines, prepend=-2)
        self.follows = (step == 0) | (step == 1) & corpus.data.column("follows").to_numpy()[self.lines]


def unmarked(tokens: np.ndarray) -> np.ndarray:
    """The plain ids of stored tokens."""
    return np.where(tokens < 0, ~tokens, tokens)


def _encode(backend: Tokenizer, texts: list[str], mark_words: bool) -> tuple[np.ndarray, np.ndarray]:
    encode = backend.encode_batch if mark_words else backend.encode_batch_fast  # the fast one keeps no word ids
    groups, line_lengths = [], np.zeros(len(texts), np.int64)
    for lines, parts in in_groups(texts):
        encodings = encode(parts, add_special_tokens=False)
        ids, lengths = flatten([encoding.ids for encoding in encodings])
        if mark_words:
            words, _ = flatten([encoding.word_ids for encoding in encodings])
            ids = np.where((np.diff(words, prepend=-1) == 0) & (positions_in(lengths) > 0), ~ids, ids)
        groups.append(ids)
        np.add.at(line_lengths, lines, lengths)
    return np.concatenate(groups), line_lengths
