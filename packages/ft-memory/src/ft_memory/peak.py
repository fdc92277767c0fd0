"""Measuring peak memory."""

import contextlib
import sys
from pathlib import Path

import torch


def peak_memory_bytes(device: torch.device | str = "cpu") -> int:
    """On a CPU, this process's peak resident size. On a GPU, the most that torch has reserved there."""
    device = torch.device(device)
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_reserved(device)
    if device.type == "mps":
        # MPS reports no peak, but its allocator keeps all that it has taken.
        return torch.mps.driver_allocated_memory()
    return _peak_resident_bytes()


def _peak_resident_bytes() -> int:
    # On Linux ru_maxrss starts from the parent's peak; VmHWM is this process's own.
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
