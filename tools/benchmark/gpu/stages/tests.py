"""The tests that need CUDA. In a rehearsal they are collected, and skip."""

import importlib.util
from xml.etree import ElementTree

from tools.benchmark.gpu.bench import Bench, Failed
from tools.benchmark.gpu.results import Record, Records, Stage, markdown
from tools.benchmark.harness.runs import ROOT


def _measure(bench: Bench, _: None, record: Record) -> None:
    report = bench.new_folder() / "report.xml"
    # Only these files are collected, as others import libraries that the machine may lack.
    files = [
        str(file) for file in ROOT.glob("packages/*/tests/**/test_*.py") if b"mark.gpu" in file.read_bytes()
    ]
    words = ["pytest", "-v", "-m", "gpu", "-o", "addopts=--import-mode=importlib --strict-markers"]
    words += ["--continue-on-collection-errors", "--tb=short", "--durations=10", f"--junitxml={report}"]
    if importlib.util.find_spec("xdist"):
        words += ["--numprocesses=auto", "--maxprocesses=12"]
    try:
        bench.run([*words, *sorted(files)], seconds=360)
    finally:
        if report.exists():
            record |= _outcomes(ElementTree.parse(report).getroot())
    if not (record["passed"] or bench.rehearses):
        raise Failed("Every test was skipped.")


def _outcomes(report: ElementTree.Element) -> Record:
    outcomes: Record = {"passed": 0, "skipped": {}, "failed": {}}
    for test in report.iterfind(".//testcase[@name]"):  # An interrupted test has no name.
        if ends := [end for end in test if end.tag in ("failure", "error", "skipped")]:
            kind = "skipped" if ends[0].tag == "skipped" else "failed"
            outcomes[kind][f"{test.get('classname')}::{test.get('name')}"] = ends[0].get("message", "")[:500]
        else:
            outcomes["passed"] += 1
    return outcomes


def _table(records: Records) -> str:
    done = [record for record in records.values() if "passed" in record]
    rows = [[record["passed"], len(record["skipped"]), len(record["failed"])] for record in done]
    return markdown(["Passed", "Skipped", "Failed"], rows, 0)


def _check(records: Records) -> list[str]:
    return [
        f"`{name.rpartition('::')[2]}` failed."
        for each in records.values()
        for name in each.get("failed", ())
    ]


STAGE = Stage("The GPU tests", {"all": None}, _measure, _table, _check)
