"""How much each class weighs in training: as --class_weights says, or by default more if it is rare."""

import numpy as np

from bert_hf.errors import InputError
from bert_hf.tasks.classification.labels import MULTI_LABEL, REGRESSION, Labels

_RARE = 10  # a class that is over this many times rarer than the commonest would never be predicted, and is weighted up


def class_weights(text: str | None, labels: Labels, targets: np.ndarray) -> list[float]:
    """Empty if all weigh alike. Balanced weights give each class the same total, or each label's two sides."""
    names = labels.names
    if text == "none" or text is None and labels.problem_type == REGRESSION:
        return []
    if text is None:
        counts = targets.sum(0) if targets.ndim == 2 else np.bincount(targets, minlength=len(names))
        weights = np.where(counts > 0, counts.max() / _RARE / counts.clip(min=1), 1).clip(min=1)
        return weights.tolist() if weights.max() > 1 else []
    if labels.problem_type == REGRESSION:
        raise InputError("Regression has no classes. Leave out --class_weights.")
    if text == "balanced" and labels.problem_type == MULTI_LABEL:
        return ((len(targets) - targets.sum(0)).clip(min=1) / targets.sum(0).clip(min=1)).tolist()
    if text == "balanced":
        return (len(targets) / len(names) / np.bincount(targets, minlength=len(names)).clip(min=1)).tolist()
    weights = np.ones(len(names))
    for item in text.split(","):
        name, _, weight = item.rpartition("=")
        try:
            weights[names.index(name.strip())] = float(weight)
        except ValueError:
            weights[:] = np.nan
        if not (weights > 0).all():
            raise InputError(
                f"--class_weights cannot read {item!r}. Write 'balanced', 'none', or label=weight with weights "
                f"above 0 and labels among {names[:30]}."
            )
    return weights.tolist()
