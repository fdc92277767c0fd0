"""A step's time against that of its kernels, with and without CUDA graphs."""

import functools
import statistics

from tools.benchmark.gpu import workload
from tools.benchmark.gpu.bench import Bench
from tools.benchmark.gpu.results import Record, Records, Stage, markdown
from tools.benchmark.gpu.workload import CHECKPOINT, GRAPHS, NF4, NO_GRAPHS, PLAIN, WARM_UP_STEPS, Case, gib

_TIMED_STEPS, _PROFILED_STEPS, _SHOWN_KERNELS = 10, 2, 8
CASES = {
    "0.6B-plain": Case("0.6B", PLAIN),
    "0.6B": Case("0.6B", NO_GRAPHS, "0.6B-plain"),
    "0.6B-graphs": Case("0.6B", GRAPHS, "0.6B-plain"),
    "8B": Case("8B", NO_GRAPHS),
    "8B-graphs": Case("8B", GRAPHS, "8B"),
    "0.6B-checkpoint": Case("0.6B", (*NO_GRAPHS, CHECKPOINT), "0.6B-plain"),
    "0.6B-checkpoint-graphs": Case("0.6B", (*GRAPHS, CHECKPOINT), "0.6B-plain"),
    "0.6B-nf4-plain": Case("0.6B", (*PLAIN, NF4)),
    "0.6B-nf4": Case("0.6B", (*NO_GRAPHS, NF4), "0.6B-nf4-plain"),
    "0.6B-nf4-graphs": Case("0.6B", (*GRAPHS, NF4), "0.6B-nf4-plain"),
    "0.6B-fp16": Case("0.6B", (*NO_GRAPHS, "compute_dtype=fp16"), "0.6B-plain"),
}


def _measure(bench: Bench, case: Case, record: Record) -> None:
    keys = workload.ft_keys(bench, case, WARM_UP_STEPS + _TIMED_STEPS + _PROFILED_STEPS)
    workload.run_steps(bench, keys, record, _PROFILED_STEPS)
    workload.require_settings(bench, case, record)


def _table(records: Records) -> str:
    rows = []
    for name, case in CASES.items():
        if "seconds" in (record := records.get(name, {})):
            step = f"{1000 * statistics.median(record['seconds'][WARM_UP_STEPS:]):.0f}"
            profile = [
                f"{record[key]:,.0f}" if key in record else "" for key in ("kernel_ms", "kernels", "launches")
            ]
            rows.append(
                [name, step, *profile, gib(record["peak_bytes"]), workload.shown_gap(case, record, records)]
            )
    tables = [
        markdown(["Case", "Step, ms", "Kernels, ms", "Kernels", "Launches", "Peak GiB", "Loss gap"], rows)
    ]
    for name in ("0.6B-graphs", "8B-graphs"):
        if top := records.get(name, {}).get("top_kernels"):
            rows = [[f"`{each['name'][:80]}`", f"{each['ms']:.1f}", f"{each['calls']:.0f}"] for each in top]
            tables.append(markdown([f"Top kernels of {name}", "ms", "Calls"], rows[:_SHOWN_KERNELS]))
    return "\n\n".join(tables)


STAGE = Stage("CUDA graphs", CASES, _measure, _table, functools.partial(workload.check_losses, CASES))
