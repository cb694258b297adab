"""What a device is good at."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

HAS_AVX2 = torch.cpu.get_capabilities().get("avx2", False)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_keeps_freed_memory = False  # only the outermost use may put the settings back


def fast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):  # true of every CPU with AMX too
        return torch.bfloat16
    return torch.float32


def rough_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The arithmetic a second that training can hope for. It only steers defaults, so a factor of two is harmless."""
    half = dtype != torch.float32
    if device.type != "cuda":
        return torch.get_num_threads() * (2.5e11 if half else 6e10)
    properties = torch.cuda.get_device_properties(device)
    per_multiprocessor = {7: 4e11, 8: 8e11}.get(properties.major, 2e12 if properties.major > 8 else 1e11)
    return properties.multi_processor_count * (per_multiprocessor if half else 1e11)


def inference_tokens(device: torch.device) -> int:
    """Tokens in a batch with no gradients: enough to fill a GPU; on a CPU, few enough to stay in its caches."""
    return 32768 if device.type == "cuda" else 1024


def autocast(device: torch.device, dtype: torch.dtype, cache: bool = False) -> torch.autocast:
    """A cached cast would outlive the CUDA graph that made it, so only inference asks for the cache."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled, cache_enabled=cache)


def to_device(batch: dict[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    tensors = {name: torch.from_numpy(values) for name, values in batch.items()}
    if device.type == "cuda":  # only a copy from pinned memory leaves the host free to run ahead
        return {name: values.pin_memory().to(device, non_blocking=True) for name, values in tensors.items()}
    return {name: values.to(device) for name, values in tensors.items()}


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc hands large blocks back to the kernel, so a CPU would fault every big tensor in afresh at every step."""
    global _keeps_freed_memory
    if _keeps_freed_memory or device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, _keeps_freed_memory = ctypes.CDLL(None), True
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # glibc cannot be asked for its settings. These are its default, and the two thresholds at which it arrives by
        # itself in a process that frees large arrays.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)
        _keeps_freed_memory = False
