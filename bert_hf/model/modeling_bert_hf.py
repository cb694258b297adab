"""The encoder and the models built on it.

`forward` takes ordinary padded batches, and the packed ones of bert-hf's collators, in which several samples share a
row. The methods whose names end in `_packed` take only those, check nothing, and so never wait for a GPU.
"""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from .configuration_bert_hf import BertHFConfig  # first, since it checks the version of transformers

# isort: split
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, PreTrainedModel, initialization
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_outputs import (
    BaseModelOutput,
    MaskedLMOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)
from transformers.utils import ModelOutput, can_return_tuple

from .attention import Attention, attention_over
from .backbone import run_backbone
from .kernels import compute_dtype, dropout, free_dropout_masks
from .layers import Block, Embeddings, MaskedTokenHead, NextSentenceHead, StockHead, norm_for, rotations
from .losses import label_losses, token_loss
from .packed import group_means, packed_batch, positions_in_samples, token_owners, whole_texts
from .padding import first_states, text_starts
from .pairs import packed_differences, padded_differences
from .truncation import truncate
from .windows import in_overlapping_windows, in_windows
from .word_path import WordPath
from .word_tags import STARTS, Spelling, WholeWords


def _given(**inputs: Tensor | None) -> dict[str, Tensor]:
    """The inputs that are not None. Positions or segments that all rows share become [rows, width] like the rest."""
    given = {name: values for name, values in inputs.items() if values is not None}
    tokens = given.get("inputs_embeds", given.get("input_ids"))
    if tokens is None:
        raise ValueError("The model has no text to read. Pass input_ids or inputs_embeds.")
    shared = [name for name in ("position_ids", "token_type_ids") if name in given]
    return given | {name: given[name].expand(tokens.shape[:2]) for name in shared}


class BertHFPreTrainedModel(PreTrainedModel):
    config_class = BertHFConfig
    base_model_prefix = "encoder"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # losses are means over the batch, so a plain Trainer must scale them itself
    _supports_sdpa = True
    _no_split_modules = ["Block"]
    _keys_to_ignore_on_load_unexpected = [
        r"^mlm\.",
        r"^nsp\.",
        r"^head\.",
        r"^classifier\.",
        r"^words\.",
        r"^spelling\.",
    ]

    @property
    def reads_packed(self) -> bool:
        return self.config.backbone is None

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, WordPath):  # as when a classifier is loaded for other labels
            initialization.zeros_(module.weight)
        if isinstance(module, Spelling):  # where a checkpoint lacks the table, each token is a word
            initialization.constant_(module.table, STARTS)
        if getattr(module, "adds_to_residual", False) and self.config.pre_norm:
            depth = 2 * self.config.num_hidden_layers
            initialization.normal_(module.weight, std=self.config.initializer_range / depth**0.5)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """By itself, transformers would fetch kernels from the Hub on a GPU and run them. Here it must be asked to."""
        kwargs.setdefault("use_kernels", "kernel_config" in kwargs)
        return super().from_pretrained(*args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Saves this code too, so that the folder loads with `trust_remote_code=True` where bert-hf is absent."""
        os.makedirs(save_directory, exist_ok=True)  # noqa: PTH103
        custom_object_save(self, save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)


class BertHFModel(BertHFPreTrainedModel):
    """The encoder alone. `AutoModel.from_pretrained(folder)` gives it."""

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__(config)
        if config.backbone is not None:
            # Otherwise the backbone chooses for itself: not every one has sdpa.
            options = {"attn_implementation": "eager"} if config._attn_implementation == "eager" else {}
            self.backbone = AutoModel.from_config(AutoConfig.for_model(**config.backbone), **options)
            if getattr(self.backbone, "pooler", None) is not None:
                self.backbone.pooler = nn.Identity()  # never read: its weights would get no gradient
        else:
            self.embeddings = Embeddings(config)
            self.layers = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
            self.final_norm = norm_for(config) if config.pre_norm else nn.Identity()
        weakref.finalize(self, free_dropout_masks)
        self.post_init()

    def train(self, mode: bool = True) -> "BertHFModel":
        if self.training and not mode:
            free_dropout_masks()
        return super().train(mode)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.tokens if self.config.backbone is None else self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        if self.config.backbone is None:
            self.embeddings.tokens = value
        else:
            self.backbone.set_input_embeddings(value)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        sample_ids: Tensor | None = None,
        first_token_only: bool = False,
        **kwargs: Any,
    ) -> BaseModelOutput:
        """With `sample_ids`, [rows, width], a token sees only the tokens of its row that have the same number.

        With `first_token_only`, our own layers give just each row's first token, [rows, 1, hidden], and so spare most
        of the last layer.
        """
        every_layer = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        with_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        inputs = _given(
            input_ids=input_ids if inputs_embeds is None else None,
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids if self.config.type_vocab_size > 1 else None,
            position_ids=position_ids,
        )
        if self.config.backbone is not None:
            if sample_ids is not None:
                raise ValueError("This kind of encoder cannot keep packed samples apart. Give it padded batches.")
            return run_backbone(self.backbone, inputs, every_layer, with_attentions)

        embedded = self.embeddings.tokens(input_ids) if inputs_embeds is None else inputs_embeds
        rows, width = embedded.shape[:2]
        limit = self.config.max_position_embeddings
        if sample_ids is not None and attention_mask is not None:
            sample_ids = sample_ids * attention_mask
        if sample_ids is not None and position_ids is None:
            position_ids = positions_in_samples(sample_ids)
        if self.config.position_embedding_type != "rotary" and not torch.compiler.is_exporting():
            longest = width if sample_ids is None or position_ids is None else int(position_ids.max()) + 1
            if longest > limit:
                raise ValueError(f"The input has {longest} tokens and this model reads {limit}: pass truncation=True.")
        if position_ids is None:
            position_ids = torch.arange(width, device=embedded.device)
            if attention_mask is not None:
                position_ids = (position_ids - text_starts(attention_mask)).clamp(min=0)
        depth = len(self.layers) + 1 if every_layer else 1
        weights: list[Tensor] | None = [] if with_attentions else None
        position_ids = position_ids.expand(rows, width)
        pattern = partial(attention_over, self.config, embedded, attention_mask, sample_ids, weights=weights)
        read = None
        if first_token_only:
            read = torch.arange(rows, device=embedded.device) * width
            read = read if attention_mask is None else read + text_starts(attention_mask)[:, 0]
        flat = self._encode(self.embeddings(embedded, position_ids, token_type_ids), position_ids, pattern, depth, read)
        states = tuple(layer.view(rows, 1 if first_token_only else width, -1) for layer in flat)
        return BaseModelOutput(
            last_hidden_state=states[-1],
            hidden_states=states if every_layer else None,
            attentions=None if weights is None else tuple(weights),
        )

    def read_packed(self, batch: Mapping[str, Tensor], read: Tensor | None, depth: int = 1) -> list[Tensor]:
        """The last `depth` layers' states, each [len(read), hidden], at the flat positions `read` (None: all)."""
        embedded, position_ids = self.embeddings.tokens(batch["input_ids"]), batch["position_ids"]
        pattern = partial(attention_over, self.config, embedded, None, batch.get("sample_ids"), batch.get("boundaries"))
        states = self.embeddings(embedded, position_ids, batch.get("token_type_ids"))
        if compute_dtype(states) == torch.bfloat16:
            states = states.bfloat16()  # halves the traffic of every norm and residual sum; fp16 could overflow
        return self._encode(states, position_ids, pattern, depth, read)

    def _encode(
        self,
        states: Tensor,
        position_ids: Tensor,
        pattern: Callable[..., Attention],
        depth: int,
        read: Tensor | None = None,
    ) -> list[Tensor]:
        """`states` are the embeddings, [rows, width, hidden]. `pattern` says who attends to whom, given a window."""
        config = self.config

        def context(window: int | None, base: float) -> tuple[Attention, Tensor | None]:
            attention = pattern(window=window)
            if config.position_embedding_type != "rotary":
                return attention, None
            return attention, rotations(position_ids, config.hidden_size // config.num_attention_heads, base)

        everywhere = context(None, config.rope_base)
        nearby = context(config.local_window, config.local_rope_base) if config.local_layers else everywhere
        states, kept = states.flatten(0, 1), []
        for index, layer in enumerate(self.layers):
            layers_left = len(self.layers) - index
            if layers_left < depth:
                kept.append(states if read is None else states.index_select(0, read))
            attention, rotation = nearby if index in (config.local_layers or ()) else everywhere
            states = layer(states, attention, rotation, read if layers_left == 1 else None)
        return [*kept, self.final_norm(states)]


class BertHFForMaskedLM(BertHFPreTrainedModel):
    """The encoder with its MLM head. For a packed batch, `logits` is [1, masked tokens, vocabulary]."""

    _tied_weights_keys = {"mlm.decoder.weight": "encoder.embeddings.tokens.weight"}

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__(config)
        self.encoder = BertHFModel(config)
        self._add_heads()
        self.post_init()

    def _add_heads(self) -> None:
        if self.config.backbone is not None:
            raise ValueError(f"A {self.config.backbone['model_type']} encoder serves for classification only.")
        self.mlm = MaskedTokenHead(self.config)

    def get_output_embeddings(self) -> nn.Linear:
        return self.mlm.decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self.mlm.decoder = value

    def _read(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, token_type_ids: Tensor | None, others: dict
    ) -> tuple[BaseModelOutput, Tensor]:
        """The encoder's output, and what an NSP head reads. Of a packed batch, only the targets have a state."""
        batch, separator = packed_batch(self.config, input_ids, token_type_ids, others), self.config.sep_token_id
        compares = self.config.next_sentence_compares and getattr(self, "nsp", None) is not None
        if batch is None:
            encoded = self.encoder(input_ids, attention_mask, token_type_ids, return_dict=True, **others)
            if not compares:
                return encoded, first_states(encoded.last_hidden_state, attention_mask)
            if input_ids is None:
                raise ValueError("This NSP head finds the two texts by their separator. Pass input_ids as well.")
            return encoded, padded_differences(encoded.last_hidden_state, input_ids, attention_mask, separator)
        if "target_positions" not in batch:
            raise ValueError("This packed batch has no masked tokens. Use MaskingCollator for a masked language model.")
        targets = batch["target_positions"]
        if compares:
            [states] = self.encoder.read_packed(batch, None)
            at_targets, of_pairs = states[targets], packed_differences(states, batch, separator)
        else:
            [states] = self.encoder.read_packed(batch, torch.cat((targets, batch["starts"])))
            at_targets, of_pairs = states.split([len(targets), len(batch["starts"])])
        return BaseModelOutput(last_hidden_state=at_targets[None]), of_pairs

    def _fill(self, states: Tensor, labels: Tensor | None) -> tuple[Tensor | None, Tensor]:
        logits = self.mlm(states)
        return token_loss(logits, labels), logits

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        if "next_sentence_label" in kwargs:
            raise ValueError("This model has no NSP head. Use AutoModelForPreTraining, with next_sentence_head=True.")
        encoded, _ = self._read(input_ids, attention_mask, token_type_ids, kwargs)
        loss, logits = self._fill(encoded.last_hidden_state, labels)
        return MaskedLMOutput(
            loss=loss, logits=logits, hidden_states=encoded.hidden_states, attentions=encoded.attentions
        )


@dataclass
class BertHFForPreTrainingOutput(ModelOutput):
    loss: Tensor | None = None
    prediction_logits: Tensor | None = None
    seq_relationship_logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class BertHFForPreTraining(BertHFForMaskedLM):
    """MLM, and NSP too where the config has `next_sentence_head`."""

    def _add_heads(self) -> None:
        super()._add_heads()
        self.nsp = NextSentenceHead(self.config) if self.config.next_sentence_head else None

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        **kwargs: Any,
    ) -> BertHFForPreTrainingOutput:
        encoded, of_pairs = self._read(input_ids, attention_mask, token_type_ids, kwargs)
        loss, logits = self._fill(encoded.last_hidden_state, labels)
        nsp_logits = None if self.nsp is None else self.nsp(of_pairs)
        if next_sentence_label is not None:
            if nsp_logits is None:
                raise ValueError("This model has no NSP head: load it with next_sentence_head=True.")
            nsp_loss = functional.cross_entropy(nsp_logits.float(), next_sentence_label.flatten())
            loss = nsp_loss if loss is None else loss + nsp_loss
        return BertHFForPreTrainingOutput(loss, logits, nsp_logits, encoded.hidden_states, encoded.attentions)


class BertHFForSequenceClassification(BertHFPreTrainedModel):
    """The encoder with one linear layer on the states that `config.pooling` names, and perhaps a word path."""

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__(config)
        self.encoder = BertHFModel(config)
        self.depth = min(4, config.num_hidden_layers) if config.pooling in ("last4", "last4_mean") else 1
        self.takes_means = config.pooling in ("mean", "last4_mean")  # or else the first token's states
        self.head = StockHead(config) if config.stock_head else nn.Identity()
        self.classifier = nn.Linear(self.depth * config.hidden_size, config.num_labels)
        self.words = WordPath(config) if config.word_terms else None
        self.post_init()

    def _join(self, pooled: list[Tensor]) -> Tensor:
        """What the last layer reads, [samples, depth * hidden]. `pooled` has one [samples, hidden] tensor a layer."""
        if self.config.pre_norm:
            # Only the last state has been through a norm; the others differ from it tenfold in scale.
            pooled = [*(functional.layer_norm(states, states.shape[-1:]) for states in pooled[:-1]), pooled[-1]]
        return self.head(torch.cat(pooled, -1))

    def classify_pooled(self, features: Tensor, of_words: Tensor | None = None) -> Tensor:
        logits = self.classifier(dropout(features, self.config.classifier_dropout if self.training else 0.0))
        if of_words is not None:
            logits = logits + of_words
        if self.config.problem_type == "regression":
            return logits.float() * self.config.target_scale + self.config.target_mean
        return logits

    def _pool(self, encoded: BaseModelOutput, attention_mask: Tensor | None, owned: Tensor | None = None) -> Tensor:
        """Of a padded batch. Where its rows are windows, `owned` [samples, rows] says whose each is."""
        layers = (*(encoded.hidden_states[-self.depth : -1] if self.depth > 1 else ()), encoded.last_hidden_state)
        real = torch.ones_like(layers[-1][..., 0]) if attention_mask is None else attention_mask
        tokens = real.sum(1)

        def of_each_row(states: Tensor) -> Tensor:
            if self.takes_means and states.shape[1] == real.shape[1]:  # some backbones' layers have pooled tokens
                return (states * (real / tokens[:, None].clamp(min=1))[..., None].to(states.dtype)).sum(1)
            return first_states(states, attention_mask)

        pooled = list(map(of_each_row, layers))
        if owned is None:
            return self._join(pooled)
        weights = owned * (tokens if self.takes_means else tokens.clamp(max=1))
        shares = weights / weights.sum(1, keepdim=True).clamp(min=1)
        return self._join([shares.to(states.dtype) @ states for states in pooled])

    def pool_packed(self, batch: Mapping[str, Tensor]) -> Tensor:
        """What the head reads. A backbone gets a padded batch instead; both are already truncated."""
        starts, owners = batch["starts"], batch.get("owner_ids")
        if self.config.backbone is not None:
            numbers = torch.arange(1, len(starts) + 1, device=starts.device)[:, None]
            mask = batch["attention_mask"]
            segments = batch.get("token_type_ids")
            encoded = self.encoder(batch["input_ids"], mask, segments, output_hidden_states=True, return_dict=True)
            return self._pool(encoded, mask, None if owners is None else owners[:, 0] == numbers)
        if owners is None and not self.takes_means:
            return self._join(self.encoder.read_packed(batch, starts, self.depth))
        layers = self.encoder.read_packed(batch, None, self.depth)
        if owners is None:
            samples, counted = token_owners(batch)
        else:
            samples, counted = (owners.flatten() - 1).clamp(min=0), owners.flatten() > 0
            if not self.takes_means:  # each window's first token alone
                counted = counted & (batch["position_ids"].flatten() == 0)
        return self._join([group_means(states, samples, counted, len(starts)).to(states.dtype) for states in layers])

    def classify_packed(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Logits, [samples, labels]."""
        of_words = self.words(*whole_texts(batch)) if self.words else None
        return self.classify_pooled(self.pool_packed(batch), of_words)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        others = kwargs | {"position_ids": position_ids, "output_hidden_states": output_hidden_states}
        if (batch := packed_batch(self.config, input_ids, token_type_ids, others)) is not None:
            logits = self.classify_packed(batch)
            loss = None if labels is None else label_losses(self.config, logits, labels).mean()
            return SequenceClassifierOutput(loss=loss, logits=logits)
        inputs = _given(
            input_ids=input_ids,
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
        )
        of_words = None
        if self.words:
            if input_ids is None:
                raise ValueError("This classifier's word path reads token ids. Pass input_ids beside inputs_embeds.")
            of_words = self.words(input_ids, inputs.get("attention_mask", torch.ones_like(input_ids)))
        if self.config.max_seq_length is not None:
            inputs = truncate(self.config, inputs, self.encoder.get_input_embeddings())
        inputs, owned = in_windows(inputs, self.config.window) if self.config.window else (inputs, None)
        every_layer = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        kwargs["first_token_only"] = not (self.takes_means or every_layer or self.training)
        encoded = self.encoder(**inputs, output_hidden_states=True, return_dict=True, **kwargs)
        logits = self.classify_pooled(self._pool(encoded, inputs.get("attention_mask"), owned), of_words)
        return SequenceClassifierOutput(
            loss=None if labels is None else label_losses(self.config, logits, labels).mean(),
            logits=logits,
            hidden_states=encoded.hidden_states if every_layer else None,
            attentions=encoded.attentions,
        )


class BertHFForTokenClassification(BertHFPreTrainedModel):
    """The encoder with a label for each token. For a packed batch, `logits` is [1, labelled tokens, labels].

    With `config.whole_words`, a padded batch may be of any length. Its logits have the word path in them, and the
    likeliest tags form whole words and whole entities. The loss, and all logits in training, are the encoder's own.
    """

    def __init__(self, config: BertHFConfig) -> None:
        super().__init__(config)
        self.encoder = BertHFModel(config)
        self.head = StockHead(config) if config.stock_head else nn.Identity()
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.spelling = Spelling(config) if config.whole_words else None
        self.words = WordPath(config) if config.word_terms else None
        self.post_init()

    def with_word_path(self, logits: Tensor, words: WholeWords) -> Tensor:
        """Both logits are flat, [tokens, labels]."""
        of_words = self.words.look_up(words.terms())[words.of_token] if self.words else 0
        return self.config.encoder_share * logits.float() + of_words

    def _tag(self, states: Tensor) -> Tensor:
        return self.classifier(dropout(self.head(states), self.config.classifier_dropout if self.training else 0.0))

    def tag_packed(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Logits at the batch's `target_positions`, [targets, labels]. A backbone gets a padded batch instead."""
        if self.reads_packed:
            return self._tag(self.encoder.read_packed(batch, batch["target_positions"])[0])
        encoded = self.encoder(batch["input_ids"], batch["attention_mask"], return_dict=True)
        return self._tag(encoded.last_hidden_state.flatten(0, 1)[batch["target_positions"]])

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        if (batch := packed_batch(self.config, input_ids, token_type_ids, kwargs)) is not None:
            if "target_positions" not in batch:
                raise ValueError("To pack rows for a tagger, give each token a label, and -100 to the special ones.")
            logits = self.tag_packed(batch)[None]
            return TokenClassifierOutput(loss=token_loss(logits, labels), logits=logits)
        optional = {name: kwargs.pop(name, None) for name in ("position_ids", "inputs_embeds")}
        inputs = _given(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids, **optional)
        if self.spelling is None or self.training:
            encoded = self.encoder(**inputs, return_dict=True, **kwargs)
            logits = self._tag(encoded.last_hidden_state)
            return TokenClassifierOutput(token_loss(logits, labels), logits, encoded.hidden_states, encoded.attentions)
        if input_ids is None:
            raise ValueError("This tagger finds its words by their token ids. Pass input_ids beside inputs_embeds.")
        mask, window = inputs.setdefault("attention_mask", torch.ones_like(input_ids)), self.config.max_seq_length
        places = None
        if window and (torch.compiler.is_exporting() or mask.shape[1] > window):
            inputs.pop("position_ids", None)  # each window counts its own
            inputs, places = in_overlapping_windows(inputs, window)
        encoded = self.encoder(**inputs, return_dict=True, **kwargs)
        own = self._tag(encoded.last_hidden_state)
        own = own if places is None else own.flatten(0, 1)[places]  # [rows, width, labels]
        words = self.spelling(input_ids.flatten(), mask.flatten())
        logits = words.decode(self.with_word_path(own.flatten(0, 1), words), self.config).view(own.shape)
        return TokenClassifierOutput(token_loss(own, labels), logits, encoded.hidden_states, encoded.attentions)
