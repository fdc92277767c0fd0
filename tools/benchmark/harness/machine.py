"""The hardware and library versions that a measurement belongs to. Linux only."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

PACKAGES = ("ft-cli", "torch", "transformers", "peft", "trl")
BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def has_native_bf16() -> bool:
    # x86 says "flags" and Arm says "Features".
    return not BF16_FLAGS.isdisjoint((_cpu_field("flags") or _cpu_field("Features")).split())


def describe_hardware() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{_cpu_field('model name') or platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{'native' if has_native_bf16() else 'no native'} bf16, {memory / 2**30:.0f} GiB"
    )


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def _cpu_field(name: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""
