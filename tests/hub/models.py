"""Small random models, ours and stock, and the inputs on which they are compared."""

import string

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from bert_hf.convert.configs import our_config
from bert_hf.hub.card import MASK_FILLING, CardText, write_card
from bert_hf.model import BertHFConfig

SIZE = {
    "vocab_size": 80,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 48,
}
CLASSIC = {"pre_norm": False, "gated_feed_forward": False, "use_bias": True, "position_embedding_type": "learned"}
BERT = {**CLASSIC, "type_vocab_size": 2, "next_sentence_head": True}
RECIPE_LAYOUTS = {
    "modern": {"next_sentence_head": True},
    "bert": BERT,
    "cornell": {**BERT, "position_embedding_type": "sinusoidal"},
    "roberta": {**CLASSIC, "type_vocab_size": 1, "pad_token_id": 1},
}
CLASSIFIER = {
    **CLASSIC,
    "type_vocab_size": 2,
    "max_seq_length": 20,
    "sep_token_id": 3,
    "id2label": {0: "no", 1: "007", 2: "a|b"},
    "text_columns": ["premise", "hypothesis"],
}
BACKBONES = {
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "electra": {"embedding_size": 8},
    "mpnet": {},
}
TEXTS = ["Sì, a good film.", "perche\u0301 no"]


def scrambled(model):
    """Fresh biases are 0 and fresh norms 1, which would hide a mix-up among them."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def ours(model_class, **layout):
    return scrambled(model_class(BertHFConfig(**SIZE | layout)))


def wrapped(model_class, model_type, **changes):
    """One of our models around a stock encoder."""
    config = our_config(model_type, {"model_type": model_type, **SIZE, **BACKBONES[model_type]})
    return ours(model_class, **config.to_diff_dict() | {"sep_token_id": 3} | changes)


def stock(auto_class, model_type, **changes):
    if model_type == "distilbert":
        changes["hidden_dim"] = SIZE["intermediate_size"]
    if model_type == "modernbert":
        special_ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
        changes = {**special_ids, "num_hidden_layers": 4, "local_attention": 6, **changes}
    return scrambled(auto_class.from_config(AutoConfig.for_model(model_type, **SIZE | changes)))


def tokenizer(pad_token_id=0, **options):
    """A token a character, with accents composed and kept."""
    specials = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    specials.insert(pad_token_id, "[PAD]")
    characters = string.ascii_lowercase + "éì.,"
    tokens = [*specials, *characters, *(f"##{character}" for character in characters), *string.digits, *"!?'-:"]
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.BertNormalizer(strip_accents=False)])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    roles = {f"{token[1:-1].lower()}_token": token for token in specials}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **options)


def save_ours(model_class, folder, **layout):
    model = ours(model_class, **layout)
    model.save_pretrained(folder)
    config = model.config
    classifies = config.max_seq_length is not None
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (config.type_vocab_size > 1)]
    tokenizer(config.pad_token_id, model_input_names=names, split_special_tokens=classifies).save_pretrained(folder)
    (folder / "loss.png").write_bytes(b"a plot")
    pair = '{"text": "The first text.", "text_pair": "The second text."}'
    text = CardText("Text classifier", "text-classification", pair) if classifies else MASK_FILLING
    write_card(folder, text, base_model=None, recipe=None, dataset_name=None, data={}, settings={}, metrics={})
    return folder


def padded(config, lengths=(19, 5, 12)):
    generator = torch.Generator().manual_seed(1)
    shape = len(lengths), max(lengths)
    mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    input_ids = torch.randint(5, config.vocab_size, shape, generator=generator).masked_fill(~mask, config.pad_token_id)
    batch = {"input_ids": input_ids, "attention_mask": mask.long()}
    if config.type_vocab_size > 1:
        batch["token_type_ids"] = torch.randint(2, shape, generator=generator)
    return batch


def packed(batch):
    """The same samples, all in one row."""
    real = batch["attention_mask"].bool()
    sample_ids, position_ids = real.nonzero().T
    row = {name: values[real] for name, values in batch.items() if name != "attention_mask"}
    return {
        name: values[None] for name, values in (row | {"sample_ids": sample_ids, "position_ids": position_ids}).items()
    }
