"""A tagger at work: finding entities in raw text, and being scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import EvaluateArguments
from bert_hf.convert.configs import complete_config
from bert_hf.convert.padded import OnnxModel
from bert_hf.devices import keeping_freed_memory
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, cell_text, read_tagged
from bert_hf.inference.predictor import AnswerOptions, Columns, Predictor, report_folder
from bert_hf.inference.scores import prefixed
from bert_hf.model import BertHFForTokenClassification
from bert_hf.tasks.tagging.sentences import REPORT_FILES, Sentences, word_answers
from bert_hf.tasks.tagging.splitting import pattern_of
from bert_hf.tasks.tagging.tags import Span, Tags, written_tags
from bert_hf.tasks.tagging.words import ANY_LENGTH, Spans, Words, WordTokenizer, find_words
from bert_hf.training.evaluation import predict_logits


@dataclass
class _RawTexts:
    texts: list[str]
    spans: list[Spans]
    words: Words


class Tagger(Predictor):
    model_class = BertHFForTokenClassification
    gives_offsets = True

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(model, tokenizer)
        complete_config(model.config, tokenizer)
        self.tags = Tags(model.config.label_names, model.config.strict_bio)
        makes_windows = isinstance(model, OnnxModel) and model.config.whole_words
        self._tokenize = WordTokenizer(tokenizer, ANY_LENGTH if makes_windows else model.config.max_seq_length)
        self._pattern = pattern_of(tokenizer)

    def text_of(self, cell: Any) -> str:
        """Neither trimmed nor composed, since the offsets must hold in the user's own text."""
        return cell if isinstance(cell, str) and cell.strip() else cell_text(cell)

    def tokenize(self, columns: Sequence[list[str]]) -> _RawTexts:
        spans = [find_words(text, self._pattern) for text in columns[0]]
        return _RawTexts(columns[0], spans, self._tokenize(columns[0], spans))

    def answer(self, tokenized: _RawTexts, options: AnswerOptions) -> Columns:
        """For each text, a list of its entities, or with plain tags of its words; and a list of their scores."""
        if options.top_k:
            raise InputError("A tagger gives one tag a word. Leave out --top_k.")
        answers: Columns = {"prediction": [], "score": []}
        by_text = word_answers(self._logits(tokenized.words), tokenized.words, self.tags)
        for text, spans, given, probabilities in zip(tokenized.texts, tokenized.spans, *by_text, strict=True):
            found, scores = [], []
            for label, first, after in self._items(text, spans, given):
                start, end, score = spans[first][0], spans[after - 1][1], float(probabilities[first:after].mean())
                if score >= (options.threshold or 0):
                    found.append({"label": label, "text": text[start:end], "start": start, "end": end})
                    scores.append(round(score, 6))
            answers["prediction"].append(found)
            answers["score"].append(scores)
        return answers

    def _logits(self, words: Words) -> np.ndarray:
        return words.final_logits(self.runner.model, predict_logits(self.runner, words.windows, self.tokenizer))

    def _items(self, text: str, spans: Spans, given: list[str]) -> list[Span]:
        """With plain tags, the parts of "48.20" or "U.K." are one word again if they have one tag."""
        if self.tags.mark_entities or not self._pattern:
            return self.tags.spans(given)
        items: list[Span] = []
        for place, (tag, (start, _)) in enumerate(zip(given, spans, strict=True)):
            at_a_mark = place and spans[place - 1][1] == start and not text[start - 1 : start + 1].isalnum()
            items.append((tag, items.pop()[1] if at_a_mark and given[place - 1] == tag else place, place + 1))
        return items

    def evaluate(self, source: Source, arguments: EvaluateArguments) -> dict[str, float]:
        """On the data's own words. Its columns are found anew, since its format may differ from the training's."""
        writing = report_folder(arguments.output_dir, REPORT_FILES, source)
        texts = read_tagged(source, arguments.text_column_names, arguments.label_column_name)
        true = self.tags.checked(texts, written_tags(texts, arguments.tag_names))
        sentences = Sentences(texts, np.arange(len(true)), true, self.tags)
        sentences.tokenize(self._tokenize)
        with keeping_freed_memory(self.model.device):
            given = sentences.answers(self._logits(sentences.tokenized))
        with writing as folder:
            sentences.explain(given, folder)
        skipped = {f"skipped {reason}": count for reason, count in texts.skipped.items()}
        return prefixed("test", sentences.score(given) | {"samples": len(true)}) | skipped
