"""The stock layouts that our encoder expresses: their configs and their weights' names, in both directions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from bert_hf.model import BertHFConfig

CLASSIC_LAYOUT = {"pre_norm": False, "gated_feed_forward": False, "use_bias": True}
MODERN_LAYOUT = {
    "pre_norm": True,
    "gated_feed_forward": True,
    "position_embedding_type": "rotary",
    "type_vocab_size": 0,
}
POSITIONS = "encoder.embeddings.positions.weight"
_SHARED_FIELDS = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings",
    "initializer_range", "tie_word_embeddings", "pad_token_id",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each table maps our name to the stock one. Several stock names, apart by spaces, are stacked into our one."""

    prefix: str  # the encoder's attribute in the stock models that have a head
    fields: dict[str, str]
    encoder: dict[str, str]
    layer_prefix: str
    layer: dict[str, str]
    heads: dict[str, str]  # of pretraining
    stock_head: str  # as our config names the layer that its text classifier has before the last
    classifier: dict[str, str]  # that layer and the last
    layout: Mapping[str, Any] = field(default_factory=lambda: {**CLASSIC_LAYOUT, "position_embedding_type": "learned"})
    decoder_bias: str | None = None  # a second name for the MLM decoder's bias, and often the only one saved
    positions_follow_padding: bool = False  # the first position's row is the one after the padding id's

    def first_position(self, config: PreTrainedConfig) -> int:
        return config.pad_token_id + 1 if self.positions_follow_padding else 0

    def our_fields(self, stock: PreTrainedConfig) -> dict[str, Any] | None:
        """The fields of the equivalent BertHFConfig, or None for a variant that our encoder cannot express."""
        if stock.hidden_size % (2 * stock.num_attention_heads):
            return None
        if self.positions_follow_padding and stock.hidden_act != "gelu":  # RoBERTa's MLM head always uses GELU
            return None
        ours = {name: getattr(stock, stock_name) for name, stock_name in self._all_fields().items()}
        ours["max_position_embeddings"] -= self.first_position(stock)
        return {**ours, **self.layout}

    def head_fields(self, stock: PreTrainedConfig | None, of_tokens: bool) -> dict[str, Any]:
        """The fields of our config that give this family's classifier of texts, or of tokens."""
        return {} if of_tokens else {"stock_head": self.stock_head, "pooling": "cls"}

    def stock_fields(self, config: BertHFConfig) -> dict[str, Any]:
        stock = {stock_name: getattr(config, name) for name, stock_name in self._all_fields().items()}
        stock["max_position_embeddings"] += self.first_position(config)
        return {**stock, "initializer_range": float(config.initializer_range)}

    def our_weights(self, stock: Mapping[str, Tensor], config: BertHFConfig) -> dict[str, Tensor]:
        """Takes a checkpoint of the bare encoder or of one with any head.

        What it lacks is left out, and a layer's weight that has no place in ours keeps its stock name.
        """
        prefix = "" if any(name.startswith(f"{self.prefix}.") for name in stock) else f"{self.prefix}."
        stock = {
            prefix + name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): tensor
            for name, tensor in stock.items()
        }
        ours = {
            name: torch.cat([stock[part] for part in parts]) if len(parts) > 1 else stock[parts[0]]
            for name, parts in self._names(config)
            if all(part in stock for part in parts)
        }
        known = {part for _, parts in self._names(config) for part in parts}
        layers = f"{self.prefix}.{self.layer_prefix}."
        ours |= {name: stock[name] for name in stock.keys() - known if name.startswith(layers)}
        if self.decoder_bias in stock:
            ours.setdefault("mlm.decoder.bias", stock[self.decoder_bias])
        if POSITIONS in ours:
            ours[POSITIONS] = ours[POSITIONS][self.first_position(config) :]
        return ours

    def stock_weights(self, ours: Mapping[str, Tensor], config: BertHFConfig) -> dict[str, Tensor]:
        ours = dict(ours)
        if POSITIONS in ours:
            ours[POSITIONS] = torch.nn.functional.pad(ours[POSITIONS], (0, 0, self.first_position(config), 0))
        stock = {
            part: tensor
            for name, parts in self._names(config)
            if name in ours
            for part, tensor in zip(parts, ours[name].chunk(len(parts)), strict=True)
        }
        if self.decoder_bias and "mlm.decoder.bias" in ours:
            stock[self.decoder_bias] = ours["mlm.decoder.bias"]
        return stock

    def _all_fields(self) -> dict[str, str]:
        return _same(*_SHARED_FIELDS) | self.fields

    def _names(self, config: BertHFConfig) -> Iterator[tuple[str, list[str]]]:
        heads = self.heads | (self.classifier if config.stock_head else _same("classifier"))
        tables = [("encoder.", f"{self.prefix}.", self.encoder), ("", "", heads)] + [
            (f"encoder.layers.{index}.", f"{self.prefix}.{self.layer_prefix}.{index}.", self.layer)
            for index in range(config.num_hidden_layers)
        ]
        for our_prefix, stock_prefix, table in tables:
            for ours, stock in table.items():
                for kind in ("weight", "bias"):
                    yield f"{our_prefix}{ours}.{kind}", [f"{stock_prefix}{part}.{kind}" for part in stock.split()]


class ModernFamily(Family):
    """ModernBERT spreads over several fields what one of ours says."""

    _BIASES = ("norm_bias", "attention_bias", "mlp_bias", "classifier_bias")

    def our_fields(self, stock: PreTrainedConfig) -> dict[str, Any] | None:
        ours = super().our_fields(stock)
        everywhere, nearby = (stock.rope_parameters[kind] for kind in ("full_attention", "sliding_attention"))
        if (
            ours is None
            or len({getattr(stock, name) for name in self._BIASES}) > 1
            or stock.classifier_activation != stock.hidden_activation
            or {everywhere["rope_type"], nearby["rope_type"]} != {"default"}
        ):
            return None
        return ours | {
            "use_bias": stock.norm_bias,
            "rope_base": everywhere["rope_theta"],
            "local_rope_base": nearby["rope_theta"],
            "local_window": stock.local_attention // 2,
            "local_layers": [index for index, kind in enumerate(stock.layer_types) if kind == "sliding_attention"],
        }

    def head_fields(self, stock: PreTrainedConfig | None, of_tokens: bool) -> dict[str, Any]:
        return {"stock_head": self.stock_head, "pooling": stock.classifier_pooling if stock else "mean"}

    def stock_fields(self, config: BertHFConfig) -> dict[str, Any]:
        return super().stock_fields(config) | {
            **({"classifier_pooling": config.pooling} if config.stock_head else {}),
            **dict.fromkeys(self._BIASES, config.use_bias),
            "classifier_activation": config.hidden_act,
            "mlp_dropout": config.hidden_dropout_prob,
            "local_attention": 2 * config.local_window,
            "layer_types": [
                "sliding_attention" if index in (config.local_layers or ()) else "full_attention"
                for index in range(config.num_hidden_layers)
            ],
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": float(config.rope_base)},
                "sliding_attention": {"rope_type": "default", "rope_theta": float(config.local_rope_base)},
            },
        }


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_CLASSIC_EMBEDDINGS = {
    "embeddings.tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.segments": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}
_BERT_ENCODER: dict[str, Any] = {
    "fields": _same(
        "intermediate_size", "type_vocab_size", "hidden_act", "layer_norm_eps",
        "hidden_dropout_prob", "attention_probs_dropout_prob",
    ),
    "encoder": _CLASSIC_EMBEDDINGS,
    "layer_prefix": "encoder.layer",
    "layer": {
        "qkv": "attention.self.query attention.self.key attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward_in": "intermediate.dense",
        "feed_forward_out": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
}  # fmt: skip
_ROBERTA = Family(
    **_BERT_ENCODER,
    prefix="roberta",
    heads={"mlm.dense": "lm_head.dense", "mlm.norm": "lm_head.layer_norm", "mlm.decoder": "lm_head.decoder"},
    stock_head="bert",
    classifier={"head.dense": "classifier.dense", "classifier": "classifier.out_proj"},
    decoder_bias="lm_head.bias",
    positions_follow_padding=True,
)
FAMILIES = {
    "bert": Family(
        **_BERT_ENCODER,
        prefix="bert",
        heads={
            "mlm.dense": "cls.predictions.transform.dense",
            "mlm.norm": "cls.predictions.transform.LayerNorm",
            "mlm.decoder": "cls.predictions.decoder",
            "nsp.pooler": "bert.pooler.dense",
            "nsp.classifier": "cls.seq_relationship",
        },
        stock_head="bert",
        classifier={"head.dense": "bert.pooler.dense", "classifier": "classifier"},
        decoder_bias="cls.predictions.bias",
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Family(
        prefix="distilbert",
        layout={**_ROBERTA.layout, "type_vocab_size": 0, "layer_norm_eps": 1e-12},
        fields={
            "intermediate_size": "hidden_dim",
            "hidden_act": "activation",
            "hidden_dropout_prob": "dropout",
            "attention_probs_dropout_prob": "attention_dropout",
        },
        encoder=_CLASSIC_EMBEDDINGS,
        layer_prefix="transformer.layer",
        layer={
            "qkv": "attention.q_lin attention.k_lin attention.v_lin",
            "attention_out": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "feed_forward_in": "ffn.lin1",
            "feed_forward_out": "ffn.lin2",
            "feed_forward_norm": "output_layer_norm",
        },
        heads={"mlm.dense": "vocab_transform", "mlm.norm": "vocab_layer_norm", "mlm.decoder": "vocab_projector"},
        stock_head="distilbert",
        classifier={"head.dense": "pre_classifier", "classifier": "classifier"},
    ),
    "modernbert": ModernFamily(
        prefix="model",
        layout=MODERN_LAYOUT,
        fields={
            "intermediate_size": "intermediate_size",
            "hidden_act": "hidden_activation",
            "layer_norm_eps": "norm_eps",
            "hidden_dropout_prob": "embedding_dropout",
            "attention_probs_dropout_prob": "attention_dropout",
        },
        encoder={"embeddings.tokens": "embeddings.tok_embeddings", **_same("embeddings.norm", "final_norm")},
        layer_prefix="layers",
        layer={
            "qkv": "attn.Wqkv",
            "attention_out": "attn.Wo",
            "attention_norm": "attn_norm",
            "feed_forward_in": "mlp.Wi",
            "feed_forward_out": "mlp.Wo",
            "feed_forward_norm": "mlp_norm",
        },
        heads={"mlm.dense": "head.dense", "mlm.norm": "head.norm", "mlm.decoder": "decoder"},
        stock_head="modernbert",
        classifier=_same("head.dense", "head.norm", "classifier"),
    ),
}
