"""The command line that every peer's script takes, and the commands that start those scripts."""

import argparse
from pathlib import Path

from tools.benchmark.harness.runs import Command


def peer_parser(description: str | None, *more_flags: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True)
    parser.add_argument("--train", type=Path, required=True, help="JSON Lines")
    parser.add_argument("--output-dir", type=Path, required=True, help="for metrics.jsonl and summary.json")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--lr", type=float, default=3e-4)
    for flag in ("--checkpointing", *more_flags):
        parser.add_argument(flag, action="store_true")
    return parser


def peer_command(script: str, *arguments: str) -> Command:
    return lambda folder: [f"tools.benchmark.peers.{script}", *arguments, f"--output-dir={folder}"]


def trl_command(*arguments: str) -> Command:
    return peer_command("trl_sft", *arguments)
