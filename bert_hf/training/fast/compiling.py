"""Compiling the encoder's block once, for all layers and batch shapes: far quicker than compiling the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from bert_hf.model.layers import Block

_PARTS = ("project", "mix")


def _call(compiled: Callable, plain: Callable, block: Block, *tensors: torch.Tensor | None) -> Any:
    if not block.training:  # evaluation is too short to repay a second compilation
        return plain(block, *tensors)
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(block, *tensors)


def compile_blocks(model: nn.Module) -> None:
    for name in _PARTS:
        plain = getattr(Block, name)
        compiled = torch.compile(plain, fullgraph=True)
        for block in model.modules():
            if isinstance(block, Block):
                setattr(block, name, partial(_call, compiled, plain, block))


def restore_blocks(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, Block):
            for name in _PARTS:
                block.__dict__.pop(name, None)
