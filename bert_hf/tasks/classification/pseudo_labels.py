"""Self-training's pseudo-labels. A student that only copies an encoder's answers learns nothing new.

So they include the word path's and a topic model's, which err elsewhere, and are drawn towards the neighbours'.
"""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from bert_hf.convert.loading import load_model, load_tokenizer
from bert_hf.data.rows import TokenizedRows
from bert_hf.model import BertHFForSequenceClassification
from bert_hf.runs.run import Run
from bert_hf.tasks.classification.decisions import as_targets, in_users_units
from bert_hf.tasks.classification.heads import Head
from bert_hf.tasks.classification.labels import SINGLE_LABEL
from bert_hf.tasks.classification.words import word_logits
from bert_hf.tasks.word_weights import WordWeights
from bert_hf.training.evaluation import predict_features

# Many classes are subjects or intents, and neighbours share those. Two or three, such as moods, cut across the
# neighbourhoods: there smoothing cost up to three points.
_FEWEST_CLASSES_FOR_NEIGHBOURS = 10
_NEIGHBOURS, _OWN_SHARE, _ROUNDS = 8, 0.2, 2
_MOST_COMPARED = 20_000  # texts among which neighbours are sought; the cost grows with their square
_SHARPNESS = 2.0


def pseudo_label(run: Run, folder: Path, texts: TokenizedRows, topics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For `with_soft_labels`, from the classifier in `folder`. `topics` is what `ask_topics` gave."""
    model = load_model(BertHFForSequenceClassification, folder, new_head=False)
    features, config = predict_features(run.runner(model, shared=False), texts, load_tokenizer(folder)), model.config
    outputs = Head.of(model)(features) + word_logits(WordWeights.of(model), texts, config)
    targets = as_targets(in_users_units(outputs, config), config.problem_type)
    if config.problem_type != SINGLE_LABEL:
        return {"unlabelled": targets}
    if topics:
        targets = np.tensordot(topics["shares"], [targets, topics["probabilities"]], 1)
    if config.num_labels >= _FEWEST_CLASSES_FOR_NEIGHBOURS:
        targets = with_neighbours(targets, features)
    sharpened = targets**_SHARPNESS
    return {"unlabelled": sharpened / sharpened.sum(1, keepdims=True)}


def with_neighbours(probabilities: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each text's probabilities, [texts, classes], drawn towards those of the texts that the encoder finds alike."""
    vectors = functional.normalize(torch.from_numpy(features - features.mean(0)))
    smoothed, groups = probabilities.copy(), -(-len(probabilities) // _MOST_COMPARED)
    for group in (slice(first, None, groups) for first in range(groups)):
        among = vectors[group]
        # A class must be able to fill a neighbourhood, or small ones would be outvoted.
        count = int(np.clip(len(among) // (10 * probabilities.shape[1]), 1, _NEIGHBOURS))
        nearest = torch.cat([(part @ among.T).topk(count).indices for part in among.split(1024)]).numpy()
        for _ in range(_ROUNDS):
            smoothed[group] = _OWN_SHARE * probabilities[group] + (1 - _OWN_SHARE) * smoothed[group][nearest].mean(1)
    return smoothed
