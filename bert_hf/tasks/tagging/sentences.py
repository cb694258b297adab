"""Tagged sentences, and a model's answers for their words."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import softmax

from bert_hf.data.rows import TokenizedRows
from bert_hf.data.tags import OUTSIDE, Span, Tags
from bert_hf.data.words import Words, WordTokenizer, as_text
from bert_hf.files.reading import TaggedTexts
from bert_hf.files.writing import write_table

REPORT_FILES = ["mistakes.csv", "per_class.csv"]
_MOST_MISTAKES = 200


def word_answers(logits: np.ndarray, words: Words, tags: Tags) -> tuple[list[list[str]], list[np.ndarray]]:
    """For each text, its words' tags and their probabilities. `logits` has a row for each token."""
    chances = softmax(logits[words.first_tokens].astype(np.float64), axis=1)
    chosen = tags.likeliest(logits[words.first_tokens], words.counts)
    given = np.array(tags.names, object)[chosen]
    if tags.mark_entities:  # an erased word has the next one's answer: it is within an entity only if that goes on
        is_first_or_last = np.isin(
            np.arange(len(given)), [words.counts.cumsum() - words.counts, words.counts.cumsum() - 1]
        )
        for word in np.flatnonzero(words.is_erased):
            goes_on = not is_first_or_last[word] and given[word][:1] in "IEL" and given[word - 1][1:] == given[word][1:]
            given[word] = f"I{given[word][1:]}" if goes_on else OUTSIDE
    return words.by_text(given.tolist()), words.by_text(chances[np.arange(len(chosen)), chosen])


@dataclass
class Sentences:
    """Some `rows` of a file's `texts`. `true` has their tags as the model spells them."""

    texts: TaggedTexts
    rows: np.ndarray
    true: list[list[str]]
    tags: Tags

    def __post_init__(self) -> None:
        self.words: list[list[str]] = self.texts.dataset.data.column("words").take(self.rows).to_pylist()

    def tokenize(self, tokenizer: WordTokenizer) -> TokenizedRows:
        self.tokenized = tokenizer(*zip(*map(as_text, self.words), strict=True))
        return self.tokenized.with_tags(self.tags.numbers(self.true), self.tags.within_a_word())

    def answers(self, logits: np.ndarray) -> list[list[str]]:
        return word_answers(logits, self.tokenized, self.tags)[0]

    def remembered_from(self, training: "Sentences") -> list[list[str]]:
        """The baseline: each word's commonest tag in `training`, and for a new word the commonest of all."""
        seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for words, tags in zip(training.words, training.true, strict=True):
            for word, tag in zip(words, tags, strict=True):
                seen[word][tag] += 1
        usual = Counter(tag for tags in training.true for tag in tags).most_common(1)[0][0]
        best = {word: counts.most_common(1)[0][0] for word, counts in seen.items()}
        return [[best.get(word, usual) for word in words] for words in self.words]

    def _spans(self, tags: list[list[str]]) -> set[tuple[int, Span]]:
        return {(index, span) for index, sentence in enumerate(tags) for span in self.tags.spans(sentence)}

    def by_type(self, given: list[list[str]]) -> dict[str | None, dict[str, float]]:
        """For each type, and under None for all together. An entity is right if its type and both its ends are."""
        true, found = self._spans(self.true), self._spans(given)
        counts = [Counter(span[0] for _, span in spans) for spans in (true & found, found, true)]

        def scores(right: int, answered: int, support: int) -> dict[str, float]:
            shares = {"precision": right / max(answered, 1), "recall": right / max(support, 1)}
            return shares | {"f1": 2 * right / max(answered + support, 1), "support": support}

        kinds = sorted(counts[1].keys() | counts[2].keys())
        table: dict[str | None, dict[str, float]] = {kind: scores(*(count[kind] for count in counts)) for kind in kinds}
        return table | {None: scores(*(count.total() for count in counts))}

    def score(self, given: list[list[str]]) -> dict[str, float]:
        pairs = [ours == true for row in zip(given, self.true, strict=True) for ours, true in zip(*row, strict=True)]
        found = {"accuracy": sum(pairs) / len(pairs)}
        if not self.tags.mark_entities:
            return found
        overall = self.by_type(given)[None]
        return {name: overall[name] for name in ("f1", "precision", "recall")} | found

    def report_lines(self, given: list[list[str]]) -> list[str]:
        table = {kind: row for kind, row in self.by_type(given).items() if kind is not None}
        width = max(map(len, ["label", *table]))
        form = "{:{width}} {precision:9.3f} {recall:7.3f} {f1:7.3f} {support:8d}"
        heading = f"{'label':{width}} precision  recall      f1  support"
        return [heading, *(form.format(kind, width=width, **row) for kind, row in table.items())]

    def write_reports(self, given: list[list[str]], folder: Path) -> None:
        table = {kind: row for kind, row in self.by_type(given).items() if kind is not None}
        columns = {
            name: [round(row[name], 4) for row in table.values()] for name in ("precision", "recall", "f1", "support")
        }
        write_table(folder / "per_class.csv", [{"label": list(table), **columns}])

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
