"""Prints a benchmark's results as Markdown and saves them as JSON."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from tools.benchmark.harness.machine import describe_hardware, versions
from tools.benchmark.harness.options import save_json
from tools.benchmark.harness.runs import Run

Columns = Mapping[str, Callable[[Run], str]]

SPEED_AND_MEMORY: Columns = {
    "Tokens": lambda run: f"{run.tokens:,}",
    "Seconds": lambda run: f"{run.seconds:.1f}",
    "Tokens/s": lambda run: f"{run.tokens_per_s:.1f}",
    "Peak GiB": lambda run: f"{run.peak_bytes / 2**30:.2f}",
    "Peak GB": lambda run: f"{run.peak_bytes / 1e9:.2f}",
    "First loss": lambda run: f"{run.first_loss:.4f}",
}


def compare(runs: Mapping[str, Run], name: str, *baselines: str) -> dict[str, float]:
    """Speed over the fastest baseline's and memory over the leanest one's, among those that were run."""
    present = [baseline for baseline in baselines if baseline in runs]
    if name not in runs or not present:
        return {}
    fastest = max(present, key=lambda baseline: runs[baseline].tokens_per_s)
    leanest = min(present, key=lambda baseline: runs[baseline].peak_bytes)
    return {
        f"Tokens/s, {name} over {fastest}": runs[name].tokens_per_s / runs[fastest].tokens_per_s,
        f"Peak memory, {name} over {leanest}": runs[name].peak_bytes / runs[leanest].peak_bytes,
    }


def require_same_tokens(runs: Mapping[str, Run], expected: int | None = None) -> None:
    """Candidates that did different work cannot be compared."""
    counts = {name: run.tokens for name, run in runs.items()} | ({"the rows": expected} if expected else {})
    if len(set(counts.values())) > 1:
        raise SystemExit(f"The candidates counted different tokens, so the ratios do not hold: {counts}")


def print_table(
    title: str, headings: Sequence[str], cells: Mapping[str, Sequence[str]], ratios: Mapping[str, float]
) -> None:
    """The keys of `cells` are the first column."""
    print(f"## {title}\n")
    print(f"{describe_hardware()}; {', '.join(f'{name} {number}' for name, number in versions().items())}.\n")
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |")
    if ratios:
        print("\n" + "\n".join(f"- {label}: {ratio:.2f}×" for label, ratio in ratios.items()))


def publish(
    title: str, runs: Mapping[str, Run], columns: Columns, ratios: Mapping[str, float], json_file: Path | None
) -> None:
    cells = {name: [cell(run) for cell in columns.values()] for name, run in runs.items()}
    print_table(title, ["Candidate", *columns], cells, ratios)
    results = {name: asdict(run) for name, run in runs.items()}
    record = {
        "title": title,
        "hardware": describe_hardware(),
        "versions": versions(),
        "runs": results,
        "ratios": ratios,
    }
    save_json(json_file, record)
