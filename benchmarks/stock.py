"""Unmodified transformers, set up as an expert would, and as the tutorials do."""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.inputs import SEED
from benchmarks.jobs import AT_FULL_SIZE_ON_GPU, DEVICE, ON_GPU, REHEARSAL, keep_freed_memory
from bert_hf.data.collators import PackingCollator
from bert_hf.data.packing import round_up
from bert_hf.data.ragged import IGNORED, starts_of
from bert_hf.data.rows import Rows
from bert_hf.devices import fast_dtype


@dataclass
class Setup:
    family: str = "bert"  # or "modernbert", whose MLM head reads masked positions only
    tutorial: bool = False  # fp32, padded to the full length, Trainer's defaults
    attention: str = "sdpa"
    cudnn: bool = False  # cuDNN attention plans anew for each shape
    compile: str | None = None  # torch.compile's mode; "reduce-overhead" is CUDA graphs, on one padded shape
    muon: bool = False
    half: bool = True  # the device's fast precision, or else fp32

    @property
    def one_shape(self) -> bool:
        return self.tutorial or self.compile == "reduce-overhead"


def features(source: Rows, collator: PackingCollator, indices: np.ndarray, setup: Setup) -> list[dict[str, Any]]:
    """The same samples that bert-hf trains on, unmasked, in memory, in the form that stock collators take."""
    samples = collator.draw(source, indices, SEED, epoch=0)
    masked = samples.targets is not None
    ids = np.where(samples.targets == IGNORED, samples.input_ids, samples.targets) if masked else samples.input_ids
    rows = []
    for index, (start, length) in enumerate(zip(starts_of(samples.lengths), samples.lengths.tolist(), strict=True)):
        row: dict[str, Any] = {"input_ids": ids[start : start + length].tolist()}
        first = length if samples.first_lengths is None else int(samples.first_lengths[index])
        if masked:
            row["special_tokens_mask"] = special = [1, *[0] * (length - 2), 1]
            special[first - 1] = 1
        if samples.first_lengths is not None and setup.family == "bert":
            row["token_type_ids"] = [0] * first + [1] * (length - first)
        if samples.labels is not None:
            row["labels"] = int(samples.labels[index])
        if samples.next_sentence_labels is not None and setup.family == "bert":  # ModernBERT is spared NSP
            row["next_sentence_label"] = int(samples.next_sentence_labels[index])
        rows.append(row)
    return rows


def masked_model(setup: Setup, tokenizer: Any, layers: int, width: int, dropout: float, pairs: bool = False) -> Any:
    common = {
        "vocab_size": round_up(len(tokenizer), 1 if setup.tutorial else 64),  # aligned, for the tensor cores
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "pad_token_id": tokenizer.pad_token_id,
        "attn_implementation": setup.attention,
    }
    if setup.family == "bert":
        dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        config = transformers.BertConfig(**common, **dropouts, intermediate_size=4 * width)
        return (transformers.BertForPreTraining if pairs else transformers.BertForMaskedLM)(config)
    config = transformers.ModernBertConfig(
        **common,
        **dict.fromkeys(["attention_dropout", "embedding_dropout", "mlp_dropout"], dropout),
        **dict.fromkeys(["cls_token_id", "bos_token_id"], tokenizer.cls_token_id),
        **dict.fromkeys(["sep_token_id", "eos_token_id"], tokenizer.sep_token_id),
        intermediate_size=round(width / 24) * 64,
        layer_types=["full_attention"] * layers,
        global_rope_theta=10000.0,
        sparse_prediction=True,
    )
    return transformers.ModernBertForMaskedLM(config)


class _MuonAndAdamW(torch.optim.Optimizer):
    """Trainer takes one optimiser, and torch's Muon only matrices."""

    def __init__(self, model: Any, args: transformers.TrainingArguments) -> None:
        matrices = [weight for name, weight in model.named_parameters() if weight.ndim == 2 and ".layers." in name]
        others = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
        common = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
        self.parts = [
            torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **common),
            torch.optim.AdamW(others, betas=(args.adam_beta1, args.adam_beta2), fused=True, **common),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure: Any = None) -> None:
        for part in self.parts:
            # accelerate gives this wrapper copies of the groups, and the schedule sets the rate in those.
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()


def trainer(
    setup: Setup, model: Any, tokenizer: Any, rows: list, length: int, masking: float | None, **training: Any
) -> transformers.Trainer:
    options = {"save_strategy": "no", "use_cpu": not ON_GPU, "remove_unused_columns": False, "disable_tqdm": True}
    if not setup.tutorial:
        keep_freed_memory()  # an expert can ask the same of glibc, through its environment variables
        torch.backends.cuda.enable_cudnn_sdp(setup.cudnn)
        options |= {
            "bf16": setup.half and fast_dtype(DEVICE) == torch.bfloat16,
            "fp16": setup.half and fast_dtype(DEVICE) == torch.float16,
            "optim": "adamw_torch_fused",
            "logging_nan_inf_filter": False,
            "dataloader_num_workers": 6 if AT_FULL_SIZE_ON_GPU else 0,
            "dataloader_persistent_workers": AT_FULL_SIZE_ON_GPU,
            "dataloader_multiprocessing_context": "fork" if AT_FULL_SIZE_ON_GPU else None,
            "accelerator_config": {"non_blocking": ON_GPU},
            "torch_compile_mode": setup.compile,
            "torch_compile_backend": "eager" if setup.compile and REHEARSAL else None,  # which takes seconds
            "ddp_find_unused_parameters": False,
        }
    args = transformers.TrainingArguments(tempfile.mkdtemp(), **options | training)
    multiple = length if setup.one_shape else 8
    if masking:
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=masking, pad_to_multiple_of=multiple
        )
    else:
        collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)
    model.accepts_loss_kwargs = False
    optimizer = _MuonAndAdamW(model.to(DEVICE), args) if setup.muon else None
    return transformers.Trainer(model, args, collator, rows, optimizers=(optimizer, None))
