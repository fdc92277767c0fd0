"""The versions and hardware that summary.json records."""

import contextlib
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import psutil
import torch

from ft_recipes.placement import Placement


def environment(placement: Placement) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in (
        "ft-cli",
        "ft-recipes",
        "ft-models",
        "ft-peft",
        "ft-memory",
        "ft-distributed",
        "tokenizers",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {
        "device": placement.device.type,
        "name": _device_name(placement.device),
        "processes": placement.world_size,
        "threads": torch.get_num_threads(),
        "host_memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
    }
    return {"versions": versions, "hardware": hardware}


def _device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
