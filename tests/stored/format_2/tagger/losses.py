"""The losses of the models' labels."""

from torch import Tensor
from torch.nn import functional

from .configuration_bert_hf import BertHFConfig


def label_losses(
    config: BertHFConfig, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None, smoothing: float = 0.0
) -> Tensor:
    """One loss a sample. With no `problem_type`, the labels' form sets it, as in the stock classes."""
    logits = logits.float()
    if config.problem_type is None:
        classes = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
        config.problem_type = "regression" if config.num_labels == 1 else classes
    if config.problem_type == "regression":
        return ((logits - labels.view_as(logits)) / config.target_scale).square().mean(-1)
    if config.problem_type == "multi_label_classification":
        return functional.binary_cross_entropy_with_logits(
            logits, labels.float(), pos_weight=class_weights, reduction="none"
        ).mean(-1)
    labels = labels if labels.is_floating_point() else labels.flatten()  # each class's probability, or one class
    return functional.cross_entropy(logits, labels, class_weights, reduction="none", label_smoothing=smoothing)


def token_loss(logits: Tensor, labels: Tensor | None) -> Tensor | None:
    """The mean over the tokens whose label is not -100, and 0 if there is none. `logits` is [rows, width, classes]."""
    if labels is None:
        return None
    total = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return total / (labels != -100).sum().clamp(min=1)
