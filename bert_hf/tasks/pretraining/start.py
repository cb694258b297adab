"""The tokenizer and the encoder that a new pretraining run starts from."""

from transformers import PreTrainedTokenizerBase

from bert_hf.arguments import PretrainArguments
from bert_hf.convert.configs import checked_config
from bert_hf.convert.loading import load_config, load_model, load_tokenizer
from bert_hf.convert.vocabulary import change_vocabulary
from bert_hf.data.coverage import with_missing_characters
from bert_hf.data.tokenizer import tokenizer_fields
from bert_hf.data.tokenizer_training import TokenizerSettings, train_tokenizer
from bert_hf.model import BertHFConfig, BertHFForPreTraining
from bert_hf.tasks import defaults
from bert_hf.tasks.configs import checked_length, overrides, own_tokenizer
from bert_hf.tasks.pretraining.data import Texts


def choose_tokenizer(arguments: PretrainArguments, texts: Texts, size: str, seed: int) -> PreTrainedTokenizerBase:
    if existing := arguments.tokenizer_name or (None if arguments.vocab_size else arguments.model_name_or_path):
        return with_missing_characters(load_tokenizer(existing, arguments.trust_remote_code), texts.sample)
    settings = TokenizerSettings(
        kind=arguments.tokenizer_type or "lossless",
        vocab_size=arguments.vocab_size or defaults.SIZES[size][2],
        lowercase=arguments.tokenizer_type != "bpe" if arguments.lowercase is None else arguments.lowercase,
        min_frequency=2 if arguments.min_frequency is None else arguments.min_frequency,
        limit_alphabet=arguments.limit_alphabet,
    )
    return train_tokenizer(texts.training.dataset, texts.training.fingerprint, texts.training_lines, settings, seed)


def sample_length(arguments: PretrainArguments, continued: BertHFConfig | None = None) -> int:
    return arguments.max_seq_length or (min(512, continued.max_position_embeddings) if continued else 128)


def starting_model(
    arguments: PretrainArguments, tokenizer: PreTrainedTokenizerBase, size: str
) -> tuple[BertHFForPreTraining, int]:
    """The model, and the most tokens in a sample."""
    changes = overrides(arguments.config_overrides)
    pairs = arguments.objective == "mlm+nsp"
    if name := arguments.model_name_or_path:
        config = load_config(name)
        length = checked_length(sample_length(arguments, config), config)
        changes.setdefault("max_position_embeddings", max(length, config.max_position_embeddings))
        changes["next_sentence_head"] = pairs or config.next_sentence_head
        model = load_model(BertHFForPreTraining, name, **changes)
        change_vocabulary(model, own_tokenizer(name, arguments.trust_remote_code), tokenizer)
        model.config.update(tokenizer_fields(tokenizer))
        return model, length

    length = sample_length(arguments)
    fields = {
        **defaults.shape(size, changes),
        "max_position_embeddings": length,
        **changes,
        **tokenizer_fields(tokenizer),
        "vocab_size": len(tokenizer),
        "next_sentence_head": pairs,
        "from_scratch": True,
    }
    config = checked_config("--config_overrides", fields)
    config.next_sentence_compares = pairs and config.pre_norm  # BERT's layout keeps BERT's head, and exports with it
    return BertHFForPreTraining(config), checked_length(length, config)
