"""Linear layers in int8 on a CPU, and finding those that cannot bear it."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from bert_hf.convert.configs import input_names
from bert_hf.errors import InputError

SAMPLE = Path(__file__).parent.parent / "sample" / "film_talk.txt"
_MOST_ERROR = 0.1  # of a layer's outputs, as a share of their spread
# Without VNNI, an x86 CPU adds pairs of products in 16 bits, which full-range weights would overflow.
_HAS_FULL_RANGE = torch.cpu.get_capabilities().get("avx512_vnni", False)


class Int8Linear(nn.Module):
    """oneDNN's int8 product, with a scale for each output and one for each token.

    A token's own scale keeps the few tokens with huge states from coarsening the rest, and one text from its batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        weight = layer.weight.detach()
        steps = weight.abs().amax(1).clamp(min=1e-12) / (127 if _HAS_FULL_RANGE else 63)
        self.packed = torch.ops.onednn.qlinear_prepack((weight / steps[:, None]).round_().to(torch.int8), None)
        self.steps, self.zeros = steps, torch.zeros(len(steps), dtype=torch.long)

    def forward(self, states: Tensor) -> Tensor:
        # 126, since in bf16 a product may come out a little too high.
        factor = 126 / _largest_sizes(states).clamp_(min=1e-12)
        rounded, step = (states * factor).round_().to(torch.int8), factor.reciprocal()
        shifted = rounded.view(torch.uint8).add_(128)  # oneDNN has fast kernels for unsigned inputs only
        product = torch.ops.onednn.qlinear_pointwise(
            shifted, 1.0, 128, self.packed, self.steps, self.zeros, None, 1.0, 0, states.dtype, "none", [], ""
        )
        if self.bias is None:
            return product.mul_(step)
        return torch.addcmul(self.bias.to(states.dtype), product, step, out=product)


def _largest_sizes(states: Tensor) -> Tensor:
    """`states.abs().amax(-1, keepdim=True)`. Positive floats are ordered as their bits, and integers are quicker."""
    bits = torch.int16 if states.element_size() == 2 else torch.int32
    return (states.view(bits) & torch.iinfo(bits).max).amax(-1, keepdim=True).view(states.dtype)


@torch.no_grad()
def robust_layers(
    model: Any, tokenizer: PreTrainedTokenizerBase, in_int8: Callable[[nn.Linear], Callable[[Tensor], Tensor]]
) -> dict[str, Any]:
    """The encoder's linear layers whose outputs change little, by name, each as `in_int8` makes it.

    They are judged on a few built-in sentences, so that no answer hangs on which texts a user sent first.
    """
    encoder = model.encoder if hasattr(model, "encoder") else model.inner.base_model
    layers, found = set(encoder.modules()), {}

    def judge(name: str, layer: nn.Linear, inputs: tuple[Tensor], exact: Tensor) -> None:
        coarse, exact = in_int8(layer), exact.flatten(0, -2)
        if (coarse(*inputs).flatten(0, -2) - exact).norm() <= _MOST_ERROR * (exact - exact.mean(0)).norm():
            found[name] = coarse

    named = [(name, layer) for name, layer in model.named_modules() if layer in layers and type(layer) is nn.Linear]
    hooks = [layer.register_forward_hook(partial(judge, name)) for name, layer in named]
    lines = SAMPLE.read_text("utf-8").split()
    texts = [" ".join(lines[start : start + 50]) for start in range(0, 1200, 300)]
    options = {"truncation": True, "max_length": min(48, model.config.max_position_embeddings), "padding": True}
    batch = tokenizer(texts, return_tensors="pt", return_token_type_ids=True, **options)
    try:
        encoder(**{name: batch[name] for name in input_names(model.config)})
    finally:
        for hook in hooks:
            hook.remove()
    return found


def with_int8_layers(model: Any, tokenizer: PreTrainedTokenizerBase) -> Any:
    """A twin of the model that shares its weights. The head, and each layer that is too sensitive, stays in float."""
    if not torch.backends.mkldnn.is_available():
        raise InputError(
            "--dtype int8 needs oneDNN, which this build of torch lacks. Leave it out, or use "
            "`bert-hf export --format onnx --quantize int8`."
        )
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for name, layer in robust_layers(model, tokenizer, Int8Linear).items():
        twin.set_submodule(name, layer)
    return twin
