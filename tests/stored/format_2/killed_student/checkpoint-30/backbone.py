"""Calling a stock encoder so that it answers as ours does: with attentions on request, and for either padding side."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from .padding import rolled_columns, take_columns, text_starts


def run_backbone(
    backbone: PreTrainedModel, inputs: dict[str, Tensor], output_hidden_states: bool, output_attentions: bool
) -> BaseModelOutput:
    """Each input is [rows, width] or [rows, width, hidden].

    Stock encoders count positions in many ways. So each text is moved to the start of its row, and its results back.
    """
    mask = inputs.get("attention_mask")
    if mask is not None:
        starts, width = text_starts(mask), mask.shape[1]
        there, back = rolled_columns(starts, width), rolled_columns(width - starts, width)
        inputs = {name: take_columns(values, there) for name, values in inputs.items()}
    with _eager_attention(backbone) if output_attentions else nullcontext():
        output = backbone(**inputs, output_hidden_states=output_hidden_states, output_attentions=output_attentions)

    def moved_back(values: Tensor, *token_dims: int) -> Tensor:
        for dim in token_dims:
            if mask is not None and values.shape[dim] == width:  # not so where tokens are pooled, or seen in bands
                shape = [-1 if other in (0, dim) else 1 for other in range(values.dim())]
                shape[dim] = width
                values = values.gather(dim, back.view(shape).expand_as(values))
        return values

    attentions = getattr(output, "attentions", None)
    if output_attentions and not attentions:
        raise ValueError(f"A {backbone.config.model_type} encoder gives no attentions. Leave out output_attentions.")
    return BaseModelOutput(
        last_hidden_state=moved_back(output.last_hidden_state, 1),
        hidden_states=output.hidden_states and tuple(moved_back(layer, 1) for layer in output.hidden_states),
        attentions=attentions and tuple(moved_back(layer, 2, 3) for layer in attentions),
    )


@contextmanager
def _eager_attention(backbone: PreTrainedModel) -> Iterator[None]:
    """The fused kernels never form the attention weights."""
    usual = backbone.config._attn_implementation
    if usual != "eager":
        backbone.set_attn_implementation("eager")
    try:
        yield
    finally:
        # In training, checkpointing may run the layers again in the backward pass, and must run them in the same way.
        if usual != "eager" and not backbone.training:
            backbone.set_attn_implementation(usual)
