"""Running a model over a data set without gradients: each sample once, on whichever process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bert_hf.data.batches import PackedData, SampleSource
from bert_hf.data.packing import Packer
from bert_hf.data.ragged import IGNORED
from bert_hf.model import BertHFConfig
from bert_hf.training.device import inference_tokens, to_device
from bert_hf.training.losses import read_targets
from bert_hf.training.operators import private_operators
from bert_hf.training.processes import Processes

# cuDNN's attention plans for each new shape, which takes longer than a whole evaluation gains from it.
_UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def packed(source: SampleSource, config: BertHFConfig, device: torch.device, target_share: float = 0.15) -> PackedData:
    """The samples, laid out as suits this model on this device."""
    few_shapes, padded = device.type == "cuda", config.backbone is not None
    return PackedData(source, Packer(config.pad_token_id or 0, source.longest, few_shapes, target_share, padded))


def pretraining_metric_names(pairs: bool) -> list[str]:
    return ["loss", "mlm_loss", "mlm_accuracy", "perplexity", *["nsp_loss", "nsp_accuracy"] * pairs]


@dataclass
class Inference:
    model: Any
    dtype: torch.dtype = torch.float32  # to autocast to
    processes: Processes | None = None
    batch_size: int | None = None  # by default, batches have a number of tokens that suits the device

    def _map(self, data: SampleSource, read: Callable[[dict[str, Tensor]], Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """The samples' indices in the order in which they were read, and the concatenated results."""
        device, half = self.model.device, self.dtype != torch.float32
        rank, ranks = (self.processes.rank, self.processes.count) if self.processes else (0, 1)
        rows = packed(data, self.model.config, device)
        batches = rows.by_length(inference_tokens(device), self.batch_size)
        self.model.eval()
        # One buffer, on the device: packing a batch then overlaps with computing the last, and no small results are
        # left scattered between the large tensors, where they would keep the heap growing.
        results, filled = torch.empty(0), 0
        precision = torch.autocast(device.type, self.dtype if half else None, half)
        with torch.no_grad(), sdpa_kernel(_UNPLANNED), precision, private_operators():
            for indices in batches[rank::ranks]:
                result = read(to_device(rows.__getitems__((0, indices)), device))  # at most a row for each sample
                if not filled:
                    results = torch.empty(len(data), result.shape[1], device=device)
                results[filled : filled + len(result)] = result
                filled += len(result)
        mine = [results[:filled].cpu().numpy()] if filled else []
        everyone = self.processes.gather(mine) if self.processes else [mine]
        order = [indices for rank in range(ranks) for indices in batches[rank::ranks]]
        return np.concatenate(order), np.concatenate([part for parts in everyone for part in parts])

    def logits(self, data: SampleSource) -> np.ndarray:
        """A classifier's logits, [samples, labels], in the data's order."""
        order, logits = self._map(data, self.model.classify_packed)
        return logits[order.argsort()]

    def likeliest_tokens(self, data: SampleSource) -> np.ndarray:
        """[samples, 2]: the best token for each sample's one target, and its probability."""

        def best(batch: dict[str, Tensor]) -> Tensor:
            states = read_targets(self.model, batch)[0][: len(batch["starts"])]
            chances, tokens = self.model.mlm(states).float().softmax(-1).max(-1)
            return torch.stack((tokens.float(), chances), 1)

        order, found = self._map(data, best)
        return found[order.argsort()]

    def pretraining_metrics(self, data: SampleSource, frequency_losses: np.ndarray) -> dict[str, float]:
        """Means over all targets, and over all pairs. Empty if the masks left nothing to predict."""
        by_frequency = torch.from_numpy(frequency_losses).float().to(self.model.device)

        def sums(batch: dict[str, Tensor]) -> Tensor:
            states, nsp_logits = read_targets(self.model, batch)
            targets = batch["targets"]
            chunks = zip(states.split(1024), targets.split(1024), strict=True)
            mlm = torch.stack([_score(self.model.mlm(chunk), expected) for chunk, expected in chunks]).sum(0)
            nsp = torch.zeros_like(mlm) if nsp_logits is None else _score(nsp_logits, batch["labels"])
            unigram = (by_frequency[targets.clamp(min=0)] * (targets != IGNORED)).sum()
            return torch.cat((mlm, nsp, unigram[None]))[None]

        totals = self._map(data, sums)[1].sum(0, dtype=np.float64).tolist()
        mlm_loss, mlm_hits, targets, nsp_loss, nsp_hits, pairs, unigram_loss = totals
        if not targets:
            return {}
        metrics = {
            "loss": mlm_loss / targets + nsp_loss / max(pairs, 1),
            "mlm_loss": mlm_loss / targets,
            "mlm_accuracy": mlm_hits / targets,
            "perplexity": float(np.exp(min(mlm_loss / targets, 700))),
            "unigram_loss": unigram_loss / targets,
        }
        return metrics | ({"nsp_loss": nsp_loss / pairs, "nsp_accuracy": nsp_hits / pairs} if pairs else {})


def _score(logits: Tensor, expected: Tensor) -> Tensor:
    """The summed loss, the hits, and the count."""
    loss = functional.cross_entropy(logits.float(), expected, reduction="sum")
    return torch.stack((loss, (logits.argmax(-1) == expected).sum().float(), (expected != IGNORED).sum().float()))
