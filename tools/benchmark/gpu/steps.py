"""Takes a run's steps and saves their times, losses and memory. Arguments: FILE PROFILED_STEPS KEY=VALUE..."""

import collections
import itertools
import json
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import ft_recipes
from ft_recipes.settings.warning_log import WarningLog
from tools.benchmark.gpu.workload import RECIPE

_TOP_KERNELS = 40
_LAUNCH = re.compile(r"cu(da)?(Launch\w*Kernel|GraphLaunch)")


def profiled(steps: Iterator[object], count: int, on_gpu: bool) -> dict[str, Any]:
    """Means over `count` steps. In a rehearsal, the CPU's operators stand for kernels."""
    with torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    ) as profile:
        for _ in range(count):
            next(steps)
    events = profile.events()
    microseconds: dict[str, list[float]] = collections.defaultdict(list)
    for event in events:
        # An annotation spans kernels that are also listed by themselves.
        if (
            event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
            and not event.is_user_annotation
        ):
            microseconds[event.name].append(
                event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
            )
    if not microseconds:
        raise SystemExit("torch's profiler saw no kernel.")
    kernels: list[dict[str, Any]] = [
        {"name": name[:300], "ms": sum(times) / 1000 / count, "calls": len(times) / count}
        for name, times in sorted(microseconds.items(), key=lambda item: -sum(item[1]))
    ]
    return {
        "kernel_ms": sum(kernel["ms"] for kernel in kernels),
        "kernels": sum(kernel["calls"] for kernel in kernels),
        "launches": sum(bool(_LAUNCH.match(event.name)) for event in events) / count,
        "top_kernels": kernels[:_TOP_KERNELS],
    }


def main() -> None:
    file, profiled_steps, keys = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    warnings = WarningLog([])
    with warnings.listening():
        run = ft_recipes.Run(RECIPE, ft_recipes.load_config(RECIPE, None, keys))
        steps = run.rehearse(file.parent)
        records = list(itertools.islice(steps, run.overview.steps - profiled_steps))
    figures = {
        "losses": [record.loss for record in records],
        "seconds": [record.seconds for record in records],
        "peak_bytes": records[-1].peak_memory_bytes,
        "settings": run.mechanics.settings() | {"compute_dtype": run.mechanics.compute_name},
        "warnings": warnings.messages,
    }
    if on_gpu := run.overview.device == "cuda":
        free, total = torch.cuda.mem_get_info()
        figures["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
        figures["bytes_outside_torch"] = total - free - torch.cuda.memory_reserved()
    file.write_text(json.dumps(figures))  # The profiler may crash the process.
    if profiled_steps:
        file.write_text(json.dumps(figures | profiled(steps, profiled_steps, on_gpu)))


if __name__ == "__main__":
    main()
