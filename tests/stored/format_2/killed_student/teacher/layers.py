"""The encoder's parts. States are flat, [tokens, hidden]: only attention knows about rows."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import Attention
from .configuration_bert_hf import BertHFConfig
from .kernels import LayerNorm, apply_linear, dropout


def norm_for(config: BertHFConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, eps=config.layer_norm_eps, bias=config.use_bias)


def angles(position_ids: Tensor, size: int, base: float) -> Tensor:
    """[..., size / 2]: each position times frequencies that fall from 1 towards 1 / base."""
    exponents = torch.arange(0, size, 2, dtype=torch.float32, device=position_ids.device) / size
    return position_ids[..., None].float() * (1.0 / base**exponents)


def sinusoids(position_ids: Tensor, config: BertHFConfig) -> Tensor:
    """The Transformer paper's table, scaled to the size of fresh token embeddings, which it would otherwise drown."""
    turned = angles(position_ids, config.hidden_size, 10000.0)
    return torch.stack((turned.sin(), turned.cos()), -1).flatten(-2) * (config.initializer_range * 2**0.5)


def rotations(position_ids: Tensor, head_size: int, base: float) -> Tensor:
    """[tokens, 2, 2, head size / 2]: the factors for a head's two halves, then for the two swapped."""
    turned = angles(position_ids.flatten(), head_size, base)
    cos, sin = turned.cos(), turned.sin()
    return torch.stack((cos, cos, -sin, sin), 1).unflatten(1, (2, 2))


class Embeddings(nn.Module):
    def __init__(self, config: BertHFConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.position_embedding_type == "learned":
            self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        if config.type_vocab_size:
            self.segments = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = norm_for(config)

    def forward(self, states: Tensor, position_ids: Tensor, token_type_ids: Tensor | None) -> Tensor:
        """`states` are the token embeddings, [rows, width, hidden]."""
        if self.config.type_vocab_size > 1 and token_type_ids is not None:
            # A product, not a look-up: the gradient of a look-up into so few rows adds up token after token.
            chosen = token_type_ids[..., None] == torch.arange(self.config.type_vocab_size, device=states.device)
            states = states + chosen.to(states.dtype) @ self.segments.weight
        elif self.config.type_vocab_size:
            states = states + self.segments.weight[0]
        if self.config.position_embedding_type == "learned":
            states = states + self.positions(position_ids)
        elif self.config.position_embedding_type == "sinusoidal":
            states = states + sinusoids(position_ids, self.config).to(states.dtype)
        return dropout(self.norm(states), self.config.hidden_dropout_prob if self.training else 0.0)


def residual_output(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    """A projection that adds to the residual stream; a pre-norm encoder starts these smaller."""
    layer = nn.Linear(inputs, outputs, bias)
    layer.adds_to_residual = True  # type: ignore[assignment]  # a mark, since quantisers pass over subclasses
    return layer


class Block(GradientCheckpointingLayer):
    """One layer. `project` and `mix` work token by token, so one compiled form of each serves every batch shape."""

    def __init__(self, config: BertHFConfig, index: int) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.use_bias
        self.heads = config.num_attention_heads
        self.pre_norm = config.pre_norm
        self.gated = config.gated_feed_forward
        self.hidden_dropout = float(config.hidden_dropout_prob)
        self.attention_dropout = float(config.attention_probs_dropout_prob)
        # The first pre-norm layer reads the embeddings, which have just been normalised.
        self.attention_norm = nn.Identity() if config.pre_norm and index == 0 else norm_for(config)
        self.qkv = nn.Linear(hidden, 3 * hidden, bias)
        self.attention_out = residual_output(hidden, hidden, bias)
        self.feed_forward_norm = norm_for(config)
        self.feed_forward_in = nn.Linear(hidden, 2 * inner if self.gated else inner, bias)
        self.activation = ACT2FN[config.hidden_act]
        self.feed_forward_out = residual_output(inner, hidden, bias)

    def forward(self, states: Tensor, attention: Attention, rotation: Tensor | None, read: Tensor | None) -> Tensor:
        """With `read`, only those tokens' new states are computed and returned."""
        query, key, value = self.project(states, rotation)
        attended = attention(query, key, value, self.attention_dropout if self.training else 0.0)
        if read is not None:
            states, attended = states.index_select(0, read), attended.index_select(0, read)
        return self.mix(states, attended)

    def project(self, states: Tensor, rotation: Tensor | None) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [tokens, heads, head size]."""
        qkv = apply_linear(self.qkv, self.attention_norm(states) if self.pre_norm else states)
        query, key, value = qkv.unflatten(1, (3, self.heads, -1)).unbind(1)
        if rotation is None:
            return query, key, value
        straight, swapped = rotation.to(qkv.dtype).flatten(2)[:, None].unbind(2)  # [tokens, 1, head size]
        query, key = (
            torch.addcmul(part * straight, part.unflatten(2, (2, -1)).flip(2).flatten(2), swapped)
            for part in (query, key)
        )
        return query, key, value

    def mix(self, states: Tensor, attended: Tensor) -> Tensor:
        probability = self.hidden_dropout if self.training else 0.0
        states = states + dropout(apply_linear(self.attention_out, attended), probability)
        if self.pre_norm:
            return states + dropout(self.feed_forward(self.feed_forward_norm(states)), probability)
        states = self.attention_norm(states)
        return self.feed_forward_norm(states + dropout(self.feed_forward(states), probability))

    def feed_forward(self, states: Tensor) -> Tensor:
        if not self.gated:
            return apply_linear(self.feed_forward_out, self.activation(apply_linear(self.feed_forward_in, states)))
        layer = self.feed_forward_in
        # An adapter, or a quantised or pruned layer, has to be called: its product is not that of its `weight`.
        if self.training and type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.bias is None:
            # Two products give two contiguous halves, whose gradients need not be joined again.
            first, second = layer.weight.chunk(2)
            inner = apply_linear(lambda states: functional.linear(states, first, None), states)
            gate = apply_linear(lambda states: functional.linear(states, second, None), states)
        else:
            inner, gate = apply_linear(layer, states).chunk(2, -1)
            inner = inner if inner.is_cuda else inner.contiguous()  # a CPU vectorises only contiguous activations
        return apply_linear(self.feed_forward_out, self.activation(inner) * gate)


class MaskedTokenHead(nn.Module):
    def __init__(self, config: BertHFConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, config.use_bias)
        self.activation = ACT2FN[config.hidden_act]
        self.norm = norm_for(config)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)

    def transform(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(apply_linear(self.dense, states)))

    def forward(self, states: Tensor) -> Tensor:
        return apply_linear(self.decoder, self.transform(states))


class StockHead(nn.Module):
    """What `config.stock_head` puts before a classifier's last layer."""

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__()
        is_modern = config.stock_head == "modernbert"
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, config.use_bias or not is_modern)
        self.activation = ACT2FN[{"bert": "tanh", "distilbert": "relu"}.get(str(config.stock_head), config.hidden_act)]
        self.norm = norm_for(config) if is_modern else nn.Identity()

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(apply_linear(self.dense, states)))


class NextSentenceHead(nn.Module):
    """Class 0: the second text follows the first. Class 1: it is a random one."""

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__()
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
        self.classifier = nn.Linear(config.hidden_size, 2)

    def forward(self, first_states: Tensor) -> Tensor:
        return self.classifier(self.pooler(first_states).tanh())
