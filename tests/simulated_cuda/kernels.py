"""Running an operator for the device, on host tensors. Where a GPU's kernel differs from a CPU's, it is written out."""

from itertools import pairwise

import torch

from tests.simulated_cuda.rules import fault

aten = torch.ops.aten
generator = torch.Generator()  # the device's own, which the host's draws do not move


def run(operator, args, kwargs):
    kernel = _KERNELS.get(operator, operator)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return kernel(*args, **kwargs)
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return kernel(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)


def _samples(boundaries):
    return [slice(start, end) for start, end in pairwise(boundaries.tolist()) if end > start]


def _attention(query, key, window, dropout_p, seed):
    """For one sample's [heads, tokens, head size]: the weights, and the factors by which dropout changes them."""
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if window is not None:
        places = torch.arange(scores.shape[-1])
        scores.masked_fill_((places - places[:, None]).abs() > window, -torch.inf)
    if not dropout_p:
        return scores.softmax(-1), 1.0
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    return scores.softmax(-1), (draws >= dropout_p) / (1 - dropout_p)


def _by_head(*tensors):
    return (tensor.float().transpose(0, 1) for tensor in tensors)


def _flash_forward(query, key, value, boundaries, _, longest, __, dropout_p, *___, window_size_left=None, **____):
    """Each of the first three is [tokens, heads, head size]."""
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        fault("flash attention takes fp16 or bf16")
    if query.shape[-1] % 8 or query.shape[-1] > 256:
        fault(f"flash attention cannot take a head size of {query.shape[-1]}")
    if boundaries.dtype != torch.int32 or boundaries[-1] != len(query) or boundaries.diff().max() > longest:
        fault("flash attention was given boundaries that do not fit its tokens")
    seed, attended = int(torch.randint(2**31, ())) if dropout_p else 0, torch.empty_like(query).contiguous()
    for sample in _samples(boundaries):
        queries, keys, values = _by_head(query[sample], key[sample], value[sample])
        weights, kept = _attention(queries, keys, window_size_left, dropout_p, seed + sample.start)
        attended[sample] = (weights * kept @ values).transpose(0, 1)
    return attended, torch.zeros(1), torch.tensor([seed, 0]), torch.tensor(0), torch.zeros(0)


def _flash_backward(upstream, query, key, value, *rest, window_size_left=None, **_):
    boundaries, dropout_p, seed = rest[2], rest[6], int(rest[8][0])
    gradients = [torch.empty_like(query).contiguous() for _ in range(3)]
    for sample in _samples(boundaries):
        errors, queries, keys, values = _by_head(upstream[sample], query[sample], key[sample], value[sample])
        weights, kept = _attention(queries, keys, window_size_left, dropout_p, seed + sample.start)
        of_scores = aten._softmax_backward_data(errors @ values.mT * kept, weights, -1, torch.float32)
        of_scores /= query.shape[-1] ** 0.5
        parts = of_scores @ keys, of_scores.mT @ queries, (weights * kept).mT @ errors
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[sample] = part.transpose(0, 1)
    return tuple(gradients)


def _widening(softmax):
    """A GPU's softmax can turn half precision into full on the way."""
    return lambda scores, dim, widens: softmax(scores.float() if widens else scores, dim, False)


def _narrowing(backward):
    return lambda upstream, result, dim, dtype: backward(upstream, result, dim, upstream.dtype).to(dtype)


def _in_fp32(product):
    """As tensor cores add up. A CPU without half precision is also many times as quick that way."""

    def kernel(*matrices, **factors):
        if len({matrix.dtype for matrix in matrices}) > 1:
            fault(f"{product} takes one dtype")
        return product(*(matrix.float() for matrix in matrices), **factors).to(matrices[0].dtype)

    return kernel


_KERNELS = {
    **{op.default: _in_fp32(op) for op in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)},
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    **{op.default: _widening(op) for op in (aten._softmax, aten._log_softmax)},
    **{op.default: _narrowing(op) for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)},
}
