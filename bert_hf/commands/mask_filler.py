"""Filling masks, for `bert-hf predict` with a pretrained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bert_hf.arguments import PredictArguments
from bert_hf.commands.saved_model import open_model
from bert_hf.data.long_lines import ends_of
from bert_hf.data.ragged import IGNORED, Samples
from bert_hf.errors import InputError
from bert_hf.model import BertHFForMaskedLM
from bert_hf.training.inference import Inference


@dataclass
class _MaskedTexts:
    """One sample for each mask: the tokens around it, and its place among them."""

    windows: list[list[int]]
    places: np.ndarray
    masks_in_text: list[int]

    def __post_init__(self) -> None:
        self.lengths = np.array([len(window) for window in self.windows], np.int64)
        self.longest = int(self.lengths.max(initial=0))

    def __len__(self) -> int:
        return len(self.windows)

    def draw(self, indices: np.ndarray, epoch: int) -> Samples:
        ids, lengths = np.concatenate([self.windows[index] for index in indices]), self.lengths[indices]
        targets = np.full(len(ids), IGNORED)
        targets[lengths.cumsum() - lengths + self.places[indices]] = 0
        return Samples(ids, lengths, targets=targets)


class MaskFiller:
    columns = ["text"]

    def __init__(self, arguments: PredictArguments) -> None:
        self.model, self.tokenizer = open_model(BertHFForMaskedLM, arguments)
        self._seen_a_mask = False

    def encode(self, columns: Sequence[list[str]]) -> _MaskedTexts:
        """A text that is too long is read in a window around each of its masks."""
        tokenizer, room = self.tokenizer, self.model.config.max_position_embeddings - 2
        windows, places, counts = [], [], []
        # Of a long stretch between two masks, only the ends are near enough to be read.
        mask, backend = tokenizer.mask_token, tokenizer.backend_tokenizer
        texts = [mask.join(ends_of(part, room, backend) for part in text.split(mask)) for text in columns[0]]
        for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]:
            masks = [place for place, token in enumerate(ids) if token == tokenizer.mask_token_id]
            counts.append(len(masks))
            for place in masks:
                start = max(0, min(place - room // 2, len(ids) - room))
                windows.append([tokenizer.cls_token_id, *ids[start : start + room], tokenizer.sep_token_id])
                places.append(place - start + 1)
        if not windows and not self._seen_a_mask:
            raise InputError(
                f"This is a pretrained model, which fills masks, and no text holds {tokenizer.mask_token}. "
                "To classify texts, first train a classifier with `bert-hf classify`."
            )
        self._seen_a_mask = True
        return _MaskedTexts(windows, np.array(places), counts)

    def answer(self, encoded: _MaskedTexts) -> dict[str, list[Any]]:
        """For each text, its mask's likeliest token; a list if it has several masks, and None if it has none."""
        best = Inference(self.model).likeliest_tokens(encoded).tolist() if len(encoded) else []
        tokens = iter([self.tokenizer.decode([int(token)]).strip() for token, _ in best])
        scores = iter([round(chance, 6) for _, chance in best])

        def by_text(values: Any) -> list[Any]:
            groups = [[next(values) for _ in range(count)] for count in encoded.masks_in_text]
            return [group[0] if len(group) == 1 else group or None for group in groups]

        return {"prediction": by_text(tokens), "score": by_text(scores)}
