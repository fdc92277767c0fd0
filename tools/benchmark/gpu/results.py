"""What a stage is, its saved results, and its part of docs/performance.md."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tools.benchmark.gpu.bench import Bench

Record = dict[str, Any]
"""One case's figures, and its `error` if it has one."""
Records = Mapping[str, Record]

_FILE = "results.json"
_END = "<!-- end of tools/gpu -->"


@dataclass(frozen=True)
class Stage:
    title: str
    cases: Mapping[str, Any]
    measure: Callable[[Bench, Any, Record], None]
    """Fills in a case's record as it goes, so that an error leaves the figures that came before it."""
    table: Callable[[Records], str]
    check: Callable[[Records], Iterable[str]] = lambda records: ()
    """Says what is wrong with the figures."""

    def faults(self, records: Records) -> list[str]:
        errors = [
            f"`{name}` failed. {record['error']}" for name, record in records.items() if "error" in record
        ]
        return [*errors, *self.check(records)]


@dataclass
class StageResults:
    machine: str
    rehearsal: bool
    records: dict[str, Record]


Results = dict[str, StageResults]


def read(folder: Path) -> Results:
    saved = json.loads((folder / _FILE).read_text()) if (folder / _FILE).exists() else {}
    return {name: StageResults(**each) for name, each in saved.items()}


def save(results: Results, folder: Path) -> None:
    partial = folder / f"{_FILE}.partial"
    partial.write_text(json.dumps({name: asdict(each) for name, each in results.items()}) + "\n")
    partial.replace(folder / _FILE)


def merge(results: Results, newer: Results) -> None:
    """A stage's cases are compared with each other, so those of another machine or day replace them all."""
    for name, each in newer.items():
        if name in results and results[name].machine == each.machine:
            results[name].records |= each.records
        else:
            results[name] = each


def markdown(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(headings) - text_columns)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, rule, *rows))


def section(stage: Stage, results: StageResults) -> str:
    notes = stage.faults(results.records)
    if absent := [f"`{case}`" for case in stage.cases if case not in results.records]:
        notes.append(f"Not run: {', '.join(absent)}.")
    parts = f"### {stage.title}", f"{results.machine}.", stage.table(results.records)
    return "\n\n".join(filter(None, [*parts, "\n".join(f"- {note}" for note in notes)])) + "\n"


def write_page(folders: Sequence[Path], stages: Mapping[str, Stage], page: Path) -> None:
    """Later folders override earlier ones. A stage without results keeps the text that it has."""
    results: Results = {}
    for folder in folders:
        saved = read(folder)
        if not saved or any(each.rehearsal for each in saved.values()):
            raise SystemExit(f"{folder} has no {_FILE}, or one from a rehearsal. {page.name} is unchanged.")
        merge(results, saved)
    text = page.read_text(encoding="utf-8")
    for name, each in results.items():
        start = f"<!-- tools/gpu {name} -->"
        if start not in text:
            text = text.replace(_END, f"{start}\n{_END}")
        before, _, rest = text.partition(start)
        after = rest[rest.index("<!-- ") :]
        text = f"{before}{start}\n\n{section(stages[name], each)}\n{after}"
    page.write_text(text, encoding="utf-8")
