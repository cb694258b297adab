"""One config for every layout of the encoder. The defaults are the modern layout at the `small` size."""

from typing import Any, Literal

import transformers

# A checkpoint's copy of this code runs where no installer has checked versions. So this stands before other imports.
LEAST_TRANSFORMERS = "5.17"
if [*map(int, transformers.__version__.split(".")[:2])] < [*map(int, LEAST_TRANSFORMERS.split("."))]:
    raise ImportError(
        f"This model needs transformers {LEAST_TRANSFORMERS} or newer, and {transformers.__version__} is installed. "
        f'Run: pip install --upgrade "transformers>={LEAST_TRANSFORMERS}"'
    )

from huggingface_hub.dataclasses import strict  # noqa: E402
from transformers import PreTrainedConfig  # noqa: E402

FORMAT_VERSION = 2  # only a model with a word path or whole words has it: earlier releases still open the others
AUTO_CLASSES = {
    "AutoModel": "BertHFModel",
    "AutoModelForMaskedLM": "BertHFForMaskedLM",
    "AutoModelForPreTraining": "BertHFForPreTraining",
    "AutoModelForSequenceClassification": "BertHFForSequenceClassification",
    "AutoModelForTokenClassification": "BertHFForTokenClassification",
}


@strict
class BertHFConfig(PreTrainedConfig):
    """The fields are explained where they stand.

    Example:
        >>> BertHFForMaskedLM(BertHFConfig(vocab_size=len(tokenizer), num_hidden_layers=4))
    """

    model_type = "bert-hf"

    format_version: int = 1

    vocab_size: int = 16384
    hidden_size: int = 512
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    intermediate_size: int = 1344
    # A hard limit for learned and sinusoidal positions; for rotary ones, the length that the model was trained at.
    max_position_embeddings: int = 512

    position_embedding_type: Literal["rotary", "learned", "sinusoidal"] = "rotary"
    rope_base: float | int = 10000.0
    pre_norm: bool = True
    gated_feed_forward: bool = True
    use_bias: bool = False  # of the linear layers and the norms alike; the MLM decoder always has one
    type_vocab_size: int = 0  # 0: no segment embeddings
    hidden_act: str = "gelu"
    layer_norm_eps: float | int = 1e-5
    initializer_range: float | int = 0.02
    hidden_dropout_prob: float | int = 0.0
    attention_probs_dropout_prob: float | int = 0.0

    # In the layers listed, a token sees `local_window` tokens to each side.
    local_layers: list[int] | None = None
    local_window: int = 64
    local_rope_base: float | int = 10000.0

    # The config of a stock encoder that takes the place of ours, when ours cannot express its layout.
    backbone: dict | None = None

    next_sentence_head: bool = False
    next_sentence_compares: bool = False  # that head reads how the two texts' mean states differ, and not [CLS]
    tie_word_embeddings: bool = True
    from_scratch: bool = False  # pretrained by bert-hf from random weights; such encoders fine-tune at higher rates

    pooling: Literal["last4", "last4_mean", "cls", "mean"] = "last4"
    # The layer that this stock family's classifier has before its last one. RoBERTa's is BERT's.
    stock_head: Literal["bert", "distilbert", "modernbert"] | None = None
    word_terms: int = 0  # the n-grams that a word path knows; 0 if it has none
    threshold: float | int = 0.5  # with several labels a text, the probability above which one is given
    classifier_dropout: float | int = 0.0
    # With these set, the classifier shortens its own input, so that every caller gets the same answer. A tagger does
    # not: there the length is that of the windows in which it was trained. "longest_first" is a stock tokenizer's cut.
    max_seq_length: int | None = None
    truncation: Literal["head_tail", "head", "tail", "windows", "longest_first"] = "head_tail"
    max_windows: int = 8  # with "windows", each has max_seq_length tokens. Past the last, a text loses its middle
    pair_separators: int = 1  # separator tokens between the two texts of a pair: BERT has 1, RoBERTa 2
    # Regression learns standardised targets, and answers on the scale of the real ones.
    target_mean: float | int = 0.0
    target_scale: float | int = 1.0
    text_columns: list[str] | None = None
    label_column: str | None = None
    keep_labels_apart: bool = False
    strict_bio: bool = False  # a tagger that learned that each entity starts with a B, as many stock ones did not
    whole_words: bool = False  # a tagger whose `forward` reads any length, and answers for whole words and entities
    encoder_share: float | int = 1.0  # of a tagger's logits, beside its word path

    pad_token_id: int | None = 0
    sep_token_id: int | None = None

    @property
    def label_names(self) -> list[str]:
        return [self.id2label[index] for index in range(self.num_labels)]

    @property
    def window(self) -> int | None:
        """The tokens in a window, if long texts are read in windows."""
        return self.max_seq_length if self.truncation == "windows" else None

    @property
    def longest_input(self) -> int | None:
        """The most tokens of one text or pair that a classifier reads."""
        return (self.window - 2) * self.max_windows + 2 if self.window else self.max_seq_length

    # Stock models give attentions only with attn_implementation="eager", and their config insists. Ours always can.
    @property
    def output_attentions(self) -> bool:
        return self._output_attentions

    @output_attentions.setter
    def output_attentions(self, value: bool) -> None:
        self._output_attentions = value

    def validate_output_attentions(self) -> None:
        pass

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"This model has format version {self.format_version}: upgrade bert-hf to open it.")
        heads = self.num_attention_heads
        if self.backbone is None and (heads < 1 or self.hidden_size % (2 * heads)):
            raise ValueError(f"hidden_size ({self.hidden_size}) must be an even multiple of the heads ({heads}).")
        self.auto_map = {
            "AutoConfig": "configuration_bert_hf.BertHFConfig",
            **{auto_class: f"modeling_bert_hf.{name}" for auto_class, name in AUTO_CLASSES.items()},
        }
