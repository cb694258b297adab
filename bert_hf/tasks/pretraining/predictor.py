"""A pretrained model at work: filling masks, and scoring held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bert_hf.arguments import EvaluateArguments
from bert_hf.data.batches import Batches, layout_for
from bert_hf.data.collators import MaskingCollator, PackingCollator
from bert_hf.data.coverage import Coverage, sample_of_texts
from bert_hf.data.long_lines import ends_of
from bert_hf.data.ragged import IGNORED
from bert_hf.data.rows import TokenizedRows
from bert_hf.data.tokenizer import text_backend
from bert_hf.errors import InputError
from bert_hf.files.reading import Source, read_corpus
from bert_hf.inference.predictor import AnswerOptions, Columns, Predictor
from bert_hf.model import BertHFForMaskedLM
from bert_hf.tasks.pretraining.corpus_rows import CorpusRows
from bert_hf.tasks.pretraining.segments import Segments
from bert_hf.training.evaluation import evaluate
from bert_hf.training.objectives import MaskedTokenLoss

_NOT_A_CLASSIFIER = "To classify texts, first train a classifier with `bert-hf classify`."


@dataclass
class _MaskedTexts:
    rows: TokenizedRows | None  # one for each mask: the tokens around it, with that mask as the only target
    masks_in_text: list[int]


class MaskFiller(Predictor):
    model_class = BertHFForMaskedLM
    _seen_a_mask = False

    def tokenize(self, columns: Sequence[list[str]]) -> _MaskedTexts:
        """A text that is too long is read in a window around each of its masks."""
        tokenizer, room = self.tokenizer, self.model.config.max_position_embeddings - 2
        # Of a long stretch between two masks, only the ends are near enough to be read.
        mask, backend = tokenizer.mask_token, tokenizer.backend_tokenizer
        texts = [mask.join(ends_of(part, room, backend) for part in text.split(mask)) for text in columns[0]]
        windows, labels, counts = [], [], []
        for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]:
            masks = [place for place, token in enumerate(ids) if token == tokenizer.mask_token_id]
            counts.append(len(masks))
            for place in masks:
                start = max(0, min(place - room // 2, len(ids) - room))
                windows.append([tokenizer.cls_token_id, *ids[start : start + room], tokenizer.sep_token_id])
                labels.append([IGNORED] * len(windows[-1]))
                labels[-1][place - start + 1] = 0
        if not windows and not self._seen_a_mask:
            raise InputError(
                f"This is a pretrained model, which fills masks, and no text holds {mask}. {_NOT_A_CLASSIFIER}"
            )
        self._seen_a_mask = True
        return _MaskedTexts(
            TokenizedRows.of(pa.table({"input_ids": windows, "labels": labels})) if windows else None, counts
        )

    def answer(self, tokenized: _MaskedTexts, options: AnswerOptions) -> Columns:
        """For each text, its mask's likeliest token; a list if it has several masks, and None if it has none."""
        options.refuse_any("a pretrained model")

        def likeliest(batch: dict[str, Tensor]) -> Tensor:
            [states] = self.runner.model.encoder.read_packed(batch, batch["target_positions"][: len(batch["starts"])])
            probabilities, tokens = self.model.mlm(states).float().softmax(-1).max(-1)
            return torch.stack((tokens.float(), probabilities), 1)

        best = []
        if tokenized.rows:
            data = Batches(tokenized.rows, PackingCollator(self.tokenizer), layout_for(self.model))
            best = self.runner.by_sample(data, likeliest).tolist()
        tokens = iter([self.tokenizer.decode([int(token)]).strip() for token, _ in best])
        scores = iter([round(probability, 6) for _, probability in best])

        def by_text(values: Any) -> list[Any]:
            groups = [[next(values) for _ in range(count)] for count in tokenized.masks_in_text]
            return [group[0] if len(group) == 1 else group or None for group in groups]

        return {"prediction": by_text(tokens), "score": by_text(scores)}

    def evaluate(self, source: Source, arguments: EvaluateArguments) -> dict[str, float]:
        """The MLM loss of each line or cell, with the masks of a run's own evaluation."""
        if arguments.label_column_name or arguments.output_dir:
            raise InputError(f"This is a pretrained model, which has no labels to report on. {_NOT_A_CLASSIFIER}")
        corpus = read_corpus(source, arguments.text_column_names[0] if arguments.text_column_names else None)
        length, everything = self.model.config.max_position_embeddings, np.ones(len(corpus.dataset), bool)
        segments = Segments(corpus.dataset, corpus.fingerprint, text_backend(self.tokenizer), length - 2)
        rows = CorpusRows(segments, everything, self.tokenizer, length)
        data = Batches(rows, MaskingCollator(self.tokenizer).for_evaluation(), layout_for(self.model))
        metrics = evaluate(self.runner, data, MaskedTokenLoss(), with_predictions=False).metrics
        coverage = Coverage.measure(self.tokenizer, sample_of_texts(corpus.dataset, np.flatnonzero(everything)))
        return {f"test_{name}": value for name, value in (metrics | {"samples": len(rows)}).items()} | coverage.report()
