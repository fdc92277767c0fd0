"""The settings of ft, TRL + PEFT and torchtune that are compared, and the ratios between them."""

import argparse
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tools.benchmark.harness.options import FT_LORA
from tools.benchmark.harness.report import compare
from tools.benchmark.harness.runs import Run


@dataclass(frozen=True)
class Candidate:
    library: Literal["ft", "trl", "torchtune"]
    arguments: list[str]
    trains_all: bool = False
    alone: bool = False
    """It needs too much memory to wait beside the others."""
    variables: Mapping[str, str] = field(default_factory=dict)


def standard_candidates(step_rows: int, native_bf16: bool) -> dict[str, Candidate]:
    ours = {
        "ft-lora": Candidate("ft", FT_LORA),
        "ft-qlora": Candidate("ft", [*FT_LORA, "lora.quantize_base=nf4"]),
        "ft-full": Candidate("ft", [], trains_all=True),
    }
    singly, together = f"--accumulation={step_rows}", f"--batch-size={step_rows}"
    peers = {f"trl-full-1x{step_rows}": Candidate("trl", [singly, "--full", "--lr=2e-5"], trains_all=True)}
    for library in ("trl", "torchtune"):
        peers[f"{library}-lora-1x{step_rows}"] = Candidate(library, [singly])
        peers[f"{library}-lora-1x{step_rows}-checkpointing"] = Candidate(library, [singly, "--checkpointing"])
    if step_rows > 1:
        peers[f"trl-lora-{step_rows}"] = Candidate("trl", [together], alone=True)
        peers[f"trl-lora-{step_rows}-padding-free"] = Candidate(
            "trl", [together, "--padding-free"], alone=True
        )
    # Emulated bf16 is over ten times slower than fp32, so nobody would choose it.
    in_bf16 = {
        f"{name}-bf16": replace(peer, arguments=[*peer.arguments, "--bf16"]) for name, peer in peers.items()
    }
    return ours | peers | (in_bf16 if native_bf16 else {})


def parse_variant(text: str) -> tuple[str, Candidate]:
    """`NAME=key=value ...` is ft-lora with more settings, or ft-full if one of the words is `full-single`.

    A key in capitals is an environment variable.
    """
    name, equals, settings = text.partition("=")
    if not (equals and re.fullmatch(r"\w[\w-]*", name)):
        raise argparse.ArgumentTypeError(f'expected NAME="key=value ...", but got {text}')
    words = shlex.split(settings)
    if bare := [word for word in words if "=" not in word and word != "full-single"]:
        raise argparse.ArgumentTypeError(f'{bare[0]} is not key=value; write NAME="key=value ..."')
    pairs = dict(word.split("=", 1) for word in words if "=" in word)
    variables = {key: value for key, value in pairs.items() if key.isupper()}
    overrides = [f"{key}={value}" for key, value in pairs.items() if key not in variables]
    full = "full-single" in words
    return name, Candidate("ft", overrides if full else [*FT_LORA, *overrides], full, variables=variables)


def groups(candidates: Mapping[str, Candidate]) -> list[list[str]]:
    """The names of those that take turns with each other."""
    found: dict[str | bool, list[str]] = {}
    for name, candidate in candidates.items():
        found.setdefault(name if candidate.alone else candidate.trains_all, []).append(name)
    return list(found.values())


def ratios(runs: Mapping[str, Run], candidates: Mapping[str, Candidate]) -> dict[str, float]:
    """Each ft candidate over each peer's best of the same kind, and over ft's defaults."""
    figures: dict[str, float] = {}
    for name, ours in candidates.items():
        if ours.library != "ft":
            continue
        # The peers have no quantised base here.
        for library in () if name == "ft-qlora" else ("trl", "torchtune"):
            kind = (library, ours.trains_all)
            peers = [peer for peer, each in candidates.items() if (each.library, each.trains_all) == kind]
            figures |= compare(runs, name, *peers)
        if name != (default := "ft-full" if ours.trains_all else "ft-lora"):
            figures |= compare(runs, name, default)
    return figures
