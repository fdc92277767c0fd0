"""The machine that a run is on."""

import contextlib
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import psutil
import torch

from ft_recipes.machine.placement import Placement

_PACKAGES = (
    "ft-cli",
    "ft-recipes",
    "ft-models",
    "ft-peft",
    "ft-memory",
    "ft-distributed",
    "ft-kernels",
    "tokenizers",
)
_CGROUP_FILES = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def environment(placement: Placement) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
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


def free_host_memory() -> int:
    """In bytes, within the limits of a container or a Slurm job."""
    free = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in _CGROUP_FILES:
                root, limit, used = _CGROUP_FILES[controllers]
                for level in (Path(group), *Path(group).parents):
                    folder = Path(root + str(level))
                    with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                        room = int((folder / limit).read_text()) - int((folder / used).read_text())
                        free.append(room + _reclaimable(folder))
    return min(free)


def _reclaimable(group: Path) -> int:
    """A control group counts cached files as used, but drops them when it needs the room."""
    with contextlib.suppress(OSError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(
            int(counts.get(f"total_{key}", counts.get(key, 0))) for key in ("inactive_file", "active_file")
        )
    return 0


def _device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
