"""Which texts to label next, from their features on a frozen encoder and the labels so far."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import logit
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances
from sklearn.preprocessing import normalize

from bert_hf.data.splits import deal_folds, subset
from bert_hf.tasks.classification.calibration import Calibration
from bert_hf.tasks.classification.embedding import Embedder
from bert_hf.tasks.classification.heads import fit_head_and_likeness, usual_weights
from bert_hf.tasks.classification.mixing import mix
from bert_hf.tasks.classification.sheet import Sheet
from bert_hf.training.objectives import LabelLoss

_UNSURE_TIMES_COUNT = 10  # the rows of a round are spread over so many times as many of the least sure
_MOST_CLUSTERED = 10_000


@dataclass
class Guesser:
    """The probe without its words, fitted on the labels so far."""

    embedder: Embedder
    features: np.ndarray  # of every text of the sheet
    logits: np.ndarray | None  # for those; None until two classes are known
    threshold: float = 0.5
    scored: np.ndarray | None = None  # the labelled texts that have out-of-fold logits, as indices of `Sheet.labelled`
    out_of_fold: np.ndarray | None = None


def fit_guesser(sheet: Sheet, embedders: list[Embedder], seed: int) -> Guesser:
    """Among several encoders the labelled texts choose, and only the best reads the others."""
    config, objective = embedders[0].model.config, LabelLoss()
    rows, labels = sheet.labelled, sheet.targets
    if len(sheet.labels.names) < 2 or not (len(rows) or any(sheet.class_texts)):
        return Guesser(embedders[0], embedders[0].cached(sheet.ids, sheet.texts), None)
    folds = deal_folds(sheet.ids[rows], labels, seed) if len(rows) else rows

    def fitted(embedder: Embedder, pool: np.ndarray) -> tuple:
        features = embedder.cached(sheet.ids[pool], lambda asked: sheet.texts(pool[asked]))
        names = embedder([list(filter(None, sheet.class_texts))]) if any(sheet.class_texts) else features[:0]
        known = features[pool.searchsorted(rows)]
        heads = fit_head_and_likeness(
            embedder.model, known, labels, folds, objective, sheet.class_texts, names, scaled_by=features
        )
        return features, *heads

    prior, scored = usual_weights(config.num_labels, False, any(sheet.class_texts))[::2], folds >= 0
    chosen = embedders[0]
    if len(embedders) > 1 and scored.any():
        parts = [fitted(embedder, np.sort(rows))[-1] for embedder in embedders]
        chosen = embedders[mix(parts, labels[scored], folds[scored], prior, objective, chosen.model).chosen]
    features, head, likeness, parts = fitted(chosen, np.arange(len(sheet.ids)))
    # The labelled rows were chosen for being hard, so no weights are fitted on them.
    logits, out_of_fold = prior[0] * head(features) + prior[1] * likeness(features), parts @ prior
    calibration = Calibration.fit(out_of_fold, labels[scored]) if labels.ndim == 2 and scored.any() else Calibration()
    return Guesser(
        chosen,
        features,
        calibration.logits(logits),
        calibration.threshold,
        np.flatnonzero(scored),
        calibration.logits(out_of_fold),
    )


def choose(
    guesser: Guesser, among: np.ndarray, count: int, has_labels: bool, is_multi_label: bool, seed: int
) -> np.ndarray:
    """At first `count` texts that are spread over all; once there are labels, over those that are least sure."""
    if has_labels and guesser.logits is not None:
        logits = guesser.logits[among]
        if is_multi_label:
            margins = np.abs(logits - logit(guesser.threshold)).min(1)
        else:
            margins = np.diff(np.partition(logits, -2, axis=1)[:, -2:])[:, 0]
        among = among[np.argsort(margins, kind="stable")[: _UNSURE_TIMES_COUNT * count]]
    among = subset(among, max(_MOST_CLUSTERED, count), seed)
    if len(among) <= count or not count:
        return among[:count]
    vectors = normalize(guesser.features[among] - guesser.features.mean(0))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # texts may have equal features
        centres = KMeans(count, n_init=1, max_iter=20, random_state=seed).fit(vectors).cluster_centers_
    chosen: list[int] = []
    for distances in pairwise_distances(centres, vectors):  # the text nearest to each centre, and none twice
        distances[chosen] = np.inf
        chosen.append(int(distances.argmin()))
    return among[chosen]
