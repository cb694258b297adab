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
from bert_hf.devices import HAS_AVX2
from bert_hf.errors import InputError

SAMPLE = Path(__file__).parent.parent / "sample" / "film_talk.txt"
_MOST_ERROR = 0.1  # of a layer's outputs, as a share of their spread
# Without VNNI, an x86 CPU adds pairs of products in 16 bits, which full-range weights would overflow.
HAS_FULL_RANGE = torch.cpu.get_capabilities().get("avx512_vnni", False)
# There oneDNN's matrix product also lays the weights out anew at each call, and its 1x1 convolution does not.
_PREFERS_CONVOLUTION = HAS_AVX2 and not HAS_FULL_RANGE


class Int8Linear(nn.Module):
    """oneDNN's int8 product, with a scale for each output and one for each token.

    A token's own scale keeps the few tokens with huge states from coarsening the rest, and one text from its batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        weight = layer.weight.detach()
        steps = weight.abs().amax(1).clamp(min=1e-12) / (127 if HAS_FULL_RANGE else 63)
        rounded = (weight / steps[:, None]).round_()
        # oneDNN has fast kernels for unsigned inputs only, so each gets 128 added. This bias takes that off again:
        # given a zero point, oneDNN would add up all the weights anew at each call.
        self.product = _int8_product(rounded.to(torch.int8), steps, bias=-128 * rounded.sum(1) * steps)

    def forward(self, states: Tensor) -> Tensor:
        # 126, since in bf16 a product may come out a little too high.
        step = _largest_sizes(states).clamp_(min=1e-12).div_(126)
        shifted = (states / step).round_().to(torch.int8).view(torch.uint8).add_(128)
        product = self.product(shifted, states.dtype)
        if self.bias is None:
            return product.mul_(step)
        return torch.addcmul(self.bias.to(states.dtype), product, step, out=product)


def _int8_product(weight: Tensor, steps: Tensor, bias: Tensor) -> Callable[[Tensor, torch.dtype], Tensor]:
    """A function from uint8 [..., inputs] to [..., outputs]. `weight` is int8, and `steps` has each output's scale."""
    onednn, (outputs, inputs) = torch.ops.onednn, weight.shape
    scales = steps, torch.zeros(outputs, dtype=torch.long), bias
    if not _PREFERS_CONVOLUTION:
        packed = onednn.qlinear_prepack(weight, None)
        return lambda rows, dtype: onednn.qlinear_pointwise(
            rows, 1.0, 0, packed, *scales, 1.0, 0, dtype, "none", [], ""
        )

    plain = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation and groups
    packed = onednn.qconv_prepack(weight[:, :, None, None], steps, 1.0, 0, *plain, [1, inputs, 1, 64])

    def convolve(rows: Tensor, dtype: torch.dtype) -> Tensor:
        image = rows.reshape(1, 1, -1, inputs).permute(0, 3, 1, 2)  # one line of pixels, with the channels last
        found = onednn.qconv_pointwise(image, 1.0, 0, packed, *scales, *plain, 1.0, 0, dtype, "none", [], "")
        return found.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], outputs)

    return convolve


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
