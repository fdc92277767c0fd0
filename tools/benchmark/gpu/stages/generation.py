"""The generation engine against transformers' `generate`, in one batch and in one stream."""

import json
from typing import NamedTuple

from tools.benchmark.gpu import workload
from tools.benchmark.gpu.bench import Bench, Failed
from tools.benchmark.gpu.results import Record, Records, Stage, markdown

_NEW_TOKENS, _REHEARSED_TOKENS = 64, 4


class Case(NamedTuple):
    shape: str
    prompts: int
    library: str

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


_SIZES = ("0.6B", 64), ("0.6B", 1), ("8B", 64)
CASES = {case.name: case for size in _SIZES for case in (Case(*size, "transformers"), Case(*size, "ft"))}


def _measure(bench: Bench, case: Case, record: Record) -> None:
    (model, _), file = workload.inputs(bench, case.shape, 1), bench.new_folder() / "figures.json"
    tokens = _REHEARSED_TOKENS if bench.rehearses else _NEW_TOKENS
    words = file, case.library, model, bench.device, case.prompts, tokens
    bench.run(["tools.benchmark.gpu.generating", *map(str, words)])
    record |= json.loads(file.read_text())
    if record["tokens"] != case.prompts * tokens:
        raise Failed(f"It wrote {record['tokens']} tokens, not {case.prompts * tokens}.")


def _table(records: Records) -> str:
    rows = []
    for name, case in CASES.items():
        record, peer = records.get(name, {}), records.get(case._replace(library="transformers").name, {})
        if speed := record.get("tokens_per_s"):
            ratio = (
                f" ({speed / peer['tokens_per_s']:.2f}×)"
                if "tokens_per_s" in peer and peer is not record
                else ""
            )
            memory = workload.gib(record["peak_bytes"])
            rows.append([f"Qwen3-{case.shape}", case.library, case.prompts, f"{speed:,.0f}{ratio}", memory])
    return markdown(["Shape", "Library", "Prompts", "New tokens/s", "Peak GiB"], rows, 2)


STAGE = Stage("Generation", CASES, _measure, _table)
