"""Telling when an error means that the disk or the memory is full."""

import errno

import torch

_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "lack of memory")


def is_out_of_memory(error: BaseException | str) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_disk_full(error: Exception) -> bool:
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    return (isinstance(error, OSError) and error.errno in codes) or _says(error, _DISK_FULL)


def _says(error: BaseException | str, phrases: tuple[str, ...]) -> bool:
    """torch and safetensors raise their own classes, with the system's words inside."""
    return any(phrase in str(error) for phrase in phrases)
