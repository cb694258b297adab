"""Texts as vectors from a frozen encoder, and a cache of them, so that no text is embedded twice."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bert_hf.convert.loading import load_config, load_model
from bert_hf.convert.sentence_encoders import text_prefix, trained_length
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.devices import keeping_freed_memory
from bert_hf.files.cache import cache_folder, digest, read_arrays, write_arrays
from bert_hf.files.own_files import weights_digest
from bert_hf.inference.runner import Runner
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.progress import passing_bar
from bert_hf.tasks.classification.rows import ClassifierTokenizer, tokenizer_for_classifier
from bert_hf.tasks.configs import own_tokenizer
from bert_hf.training.evaluation import predict_features

_TEXTS_A_PART = 1000  # each part is stored as soon as it is ready, so an interrupted round loses little


class Embedder:
    """What a new classifier's head would read, on the encoder `name`. `fields` are for its config."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, trust_remote_code: bool = False, **fields: Any
    ) -> None:
        own, positions = own_tokenizer(name, trust_remote_code), load_config(name).max_position_embeddings
        length = min(trained_length(name) or positions, positions)
        fields |= tokenizer_fields(own) | {"max_seq_length": length}
        self.model = load_model(BertHFForSequenceClassification, name, **fields)
        self.tokenizer = tokenizer_for_classifier(self.model.config, own, text_prefix(name))
        self.to_rows = ClassifierTokenizer(self.tokenizer, self.model.config)
        self.key = digest(
            weights_digest(self.model.encoder), self.to_rows.backend.to_str(), length, self.model.config.pooling
        )
        self.runner = Runner(self.model.to(device), dtype)

    def __call__(self, columns: Sequence[list[str]]) -> np.ndarray:
        """[texts, features], for one column of texts or two for pairs."""
        return predict_features(self.runner, self.to_rows.texts(columns), self.tokenizer)

    def cached(self, ids: np.ndarray, texts_of: Callable[[np.ndarray], Sequence[list[str]]]) -> np.ndarray:
        """The same for the texts with these distinct `text_ids`. `texts_of` is asked for those that are not stored."""
        folder, order = cache_folder(f"features-{self.key}"), ids.argsort()
        features, is_known = (
            np.zeros((len(ids), self.model.classifier.in_features), np.float32),
            np.zeros(len(ids), bool),
        )

        def take(part: dict[str, Any]) -> None:
            places = order[ids.searchsorted(part["ids"], sorter=order).clip(max=len(ids) - 1)]
            is_wanted = ids[places] == part["ids"]
            features[places[is_wanted]], is_known[places[is_wanted]] = part["features"][is_wanted], True

        for stored in filter(None, map(read_arrays, sorted(folder.glob("*.npz")))):
            take(stored)
        missing = np.flatnonzero(~is_known)
        with (
            passing_bar("Reading the texts", "text", total=len(missing)) as bar,
            keeping_freed_memory(self.model.device),
        ):
            for start in range(0, len(missing), _TEXTS_A_PART):
                rows = missing[start : start + _TEXTS_A_PART]
                part = {"ids": ids[rows], "features": self(texts_of(rows)).astype(np.float16)}
                write_arrays(folder / f"{digest(ids[rows].tobytes())}.npz", part)
                take(part)
                bar.update(len(rows))
        return features
