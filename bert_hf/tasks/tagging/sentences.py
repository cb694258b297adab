"""Tagged sentences, and a model's answers for their words."""

import logging
from dataclasses import dataclass
from itertools import compress
from operator import eq
from pathlib import Path

import numpy as np
from scipy.special import log_softmax, softmax

from bert_hf.data.ragged import IGNORED
from bert_hf.data.rows import TokenizedRows
from bert_hf.files.reading import Texts
from bert_hf.files.reading.tagged import NO_TAG
from bert_hf.files.writing import write_table
from bert_hf.inference.scores import (
    Scores,
    per_class,
    per_class_lines,
    precision_recall_f1,
    resampled_sums,
    with_interval,
)
from bert_hf.tasks.tagging.tags import OUTSIDE, Span, Tags
from bert_hf.tasks.tagging.words import Words, WordTokenizer, as_text

logger = logging.getLogger(__name__)
REPORT_FILES = ["mistakes.csv", "per_class.csv"]
_MOST_MISTAKES = 200


def word_answers(logits: np.ndarray, words: Words, tags: Tags) -> tuple[list[list[str]], list[np.ndarray]]:
    """For each text, its words' tags and their probabilities. `logits` has a row for each token."""
    probabilities = softmax(logits[words.first_tokens].astype(np.float64), axis=1)
    chosen = tags.likeliest(logits[words.first_tokens], words.counts)
    given = np.array(tags.names, object)[chosen]
    if tags.mark_entities:  # an erased word has the next one's answer: it is within an entity only if that goes on
        is_first_or_last = np.isin(
            np.arange(len(given)), [words.counts.cumsum() - words.counts, words.counts.cumsum() - 1]
        )
        for word in np.flatnonzero(words.is_erased):
            goes_on = not is_first_or_last[word] and given[word][:1] in "IEL" and given[word - 1][1:] == given[word][1:]
            given[word] = f"I{given[word][1:]}" if goes_on else OUTSIDE
    return words.by_text(given.tolist()), words.by_text(probabilities[np.arange(len(chosen)), chosen])


@dataclass
class Sentences:
    """Some `rows` of a file's `texts`. `true` has the tags of the words that have one, as the model spells them."""

    texts: Texts
    rows: np.ndarray
    true: list[list[str]]
    tags: Tags

    def __post_init__(self) -> None:
        table = self.texts.dataset.data.table.take(self.rows)
        self._all_words = table["words"].to_pylist()
        self._has_tag = [[tag not in NO_TAG for tag in tags] for tags in table["tags"].to_pylist()]
        self.words = self._of_tagged_words(self._all_words)

    def _of_tagged_words(self, rows: list[list[str]]) -> list[list[str]]:
        return [list(compress(*row)) for row in zip(rows, self._has_tag, strict=True)]

    def tokenize(self, tokenizer: WordTokenizer, for_training: bool = False) -> TokenizedRows:
        """Outside training every token has a target, since only those get logits."""
        self.tokenized = tokenizer(*zip(*map(as_text, self._all_words), strict=True))
        has_tag = np.concatenate(self._has_tag)
        of_words = np.zeros(len(has_tag), np.int64)
        of_words[has_tag] = self.tags.numbers(self.true)
        self.token_tags = self.tokenized.tags_of_tokens(of_words, self.tags.within_a_word())
        self.is_counted = has_tag[self.tokenized.words_of_tokens]
        of_words = np.arange(len(self.true)).repeat(self.tokenized.counts)
        self.sentence_of_tokens = of_words[self.tokenized.words_of_tokens]
        return self.tokenized.with_targets(np.where(self.is_counted | (not for_training), self.token_tags, IGNORED))

    def answers(self, logits: np.ndarray) -> list[list[str]]:
        return self._of_tagged_words(word_answers(logits, self.tokenized, self.tags)[0])

    def _spans(self, tags: list[list[str]]) -> set[tuple[int, Span]]:
        return {(index, span) for index, sentence in enumerate(tags) for span in self.tags.spans(sentence)}

    def _counts(self, given: list[list[str]]) -> tuple[list[str], dict[str, np.ndarray]]:
        """The types, and three counts of entities, each [sentences, types]. One is right if its type and ends are."""
        true, found = self._spans(self.true), self._spans(given)
        kinds = {kind: column for column, kind in enumerate(sorted({span[0] for _, span in true | found}))}
        counts = {}
        for name, spans in (("right", true & found), ("given", found), ("true", true)):
            counts[name] = np.zeros((len(given), len(kinds)), np.int32)
            for index, (kind, _, _) in spans:
                counts[name][index, kinds[kind]] += 1
        return list(kinds), counts

    def score(self, given: list[list[str]]) -> Scores:
        """Intervals resample whole sentences."""
        right_words = np.array([sum(map(eq, *row)) for row in zip(given, self.true, strict=True)])
        entities = {name: counts.sum(1) for name, counts in self._counts(given)[1].items()}
        sums = resampled_sums(right_words=right_words, words=np.array(list(map(len, given))), **entities)
        scores = with_interval("accuracy", sums["right_words"] / sums["words"], sums["words"][0])
        if self.tags.mark_entities:
            for name, values in precision_recall_f1(sums["right"], sums["given"], sums["true"]).items():
                scores |= with_interval(name, values, sums["given" if name == "precision" else "true"][0])
        return scores

    def main_score(self, given: list[list[str]], chosen: np.ndarray) -> float:
        """F1, or with plain tags accuracy, on the `chosen` sentences."""
        if not self.tags.mark_entities:
            return float(np.mean([same for row in chosen for same in map(eq, given[row], self.true[row])]))
        sums = {name: counts[chosen].sum() for name, counts in self._counts(given)[1].items()}
        return float(precision_recall_f1(**sums)["f1"])

    def loss(self, logits: np.ndarray) -> Scores:
        """The encoder's, as the mean over the tokens."""
        losses = -log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(logits)), self.token_tags]
        sentences, counted = self.sentence_of_tokens, self.is_counted
        sums = resampled_sums(loss=np.bincount(sentences, losses * counted), tokens=np.bincount(sentences, counted))
        return with_interval("loss", sums["loss"] / sums["tokens"])

    def explain(self, given: list[list[str]], folder: Path | None) -> None:
        """Logs each type's scores; with a folder, also writes them, and the mistakes."""
        kinds, counts = self._counts(given)
        table = per_class(kinds, **counts)
        logger.info("%s", per_class_lines(table))
        if folder is None:
            return
        write_table(folder / "per_class.csv", [table])

        true, found = self._spans(self.true), self._spans(given)
        wrong = sorted({index for index, _ in true ^ found})[:_MOST_MISTAKES]

        def spelled(index: int, tags: list[list[str]], spans: set[tuple[int, Span]]) -> str:
            others = (span for span in self.tags.spans(tags[index]) if (index, span) not in spans)
            return "; ".join(f"{' '.join(self.words[index][start:end])} ({kind})" for kind, start, end in others)

        mistakes = {
            "row": [self.texts.dataset[int(self.rows[index])]["row"] for index in wrong],
            "missed": [spelled(index, self.true, found) for index in wrong],
            "wrongly given": [spelled(index, given, true) for index in wrong],
            "text": [" ".join(self.words[index]) for index in wrong],
        }
        write_table(folder / "mistakes.csv", [mistakes])
