"""The device's memory. Each block is one of the host's under another name, so a tensor has a twin on either side."""

import math
import weakref
from dataclasses import dataclass

import torch

CUDA = torch.device("cuda", 0)


@dataclass
class Usage:
    """In bytes."""

    now: int = 0
    peak: int = 0
    limit: float = math.inf

    def change(self, size):
        if self.now + size > self.limit and size > 0:
            raise torch.OutOfMemoryError("The simulated device is out of memory.")
        self.now += size
        self.peak = max(self.peak, self.now)


usage = Usage()


class _Sparse(torch.Tensor):
    """An embedding's gradient. To make a real sparse tensor on the device, torch would ask the driver for memory."""

    is_sparse = True

    def __new__(cls, host):
        return cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=CUDA)

    def __init__(self, host):
        self.host = host

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError  # the device's dispatch mode comes first


def on_device(tensor):
    """The device's twin of a tensor that an operator has just made."""
    if tensor.is_sparse:
        return _Sparse(tensor)
    host = tensor.untyped_storage()
    block = host.twin() if hasattr(host, "twin") else None
    if block is None:
        usage.change(host.nbytes())
        block = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
        block.host, host.twin = host, weakref.ref(block)
        weakref.finalize(block, usage.change, -host.nbytes())
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": tensor.dtype}, block)


def on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    if tensor.is_sparse:
        return tensor.host
    host = tensor.untyped_storage().host
    return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensors_in(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [found for value in values for found in tensors_in(value)] if isinstance(values, list | tuple) else []


def for_each_tensor(function, values):
    """`values`, an operator's arguments or results, with `function` applied to each tensor."""
    if isinstance(values, dict):
        return {name: for_each_tensor(function, value) for name, value in values.items()}
    if type(values) in (list, tuple):
        return type(values)(for_each_tensor(function, value) for value in values)
    return function(values) if isinstance(values, torch.Tensor) else values
