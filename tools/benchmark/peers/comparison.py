"""Trains ft and its peers on one workload, in turns, and reports speed, memory and share of the matmul rate."""

import argparse
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ft_models
from tools.benchmark.harness.flops import training_flops
from tools.benchmark.harness.labels import label_rows, load_tokenizer
from tools.benchmark.harness.machine import has_native_bf16
from tools.benchmark.harness.matmul_rate import Sample, average_rate, sampling
from tools.benchmark.harness.options import LORA_RANK, benchmark_parser, positive
from tools.benchmark.harness.report import SPEED_AND_MEMORY, Columns, publish, require_same_tokens
from tools.benchmark.harness.rows import write_rows
from tools.benchmark.harness.runs import Command, InEnvironment, Run, ft_command
from tools.benchmark.harness.turns import run_in_turns
from tools.benchmark.peers.candidates import Candidate, groups, parse_variant, ratios, standard_candidates
from tools.benchmark.peers.commands import peer_command, trl_command
from tools.benchmark.peers.torchtune_environment import torchtune_python

DEFAULT_MAX_SEQ_LEN = 4096
COLUMNS: Columns = {
    **SPEED_AND_MEMORY,
    "GFLOP/s": lambda run: f"{run.summary['flops'] / run.seconds / 1e9:.1f}",
    "Matmul GFLOP/s": lambda run: f"{run.summary['matmul_flops_per_s'] / 1e9:.1f}",
    "Share": lambda run: f"{run.summary['flops'] / run.seconds / run.summary['matmul_flops_per_s']:.0%}",
}


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    train: Path
    """Holds the rows of all the steps, and no others."""


class Comparison:
    """A workload adds its own options to `parser`, and passes what that parsed to `run`."""

    def __init__(self, description: str | None, *, step_rows: int, steps: int, large: bool = False) -> None:
        """A `large` workload runs, unless asked for others, only as many as fit in memory together."""
        self._step_rows = step_rows
        self._standard = standard_candidates(step_rows, has_native_bf16())
        # Read first, so that `--only` knows the names.
        variants = argparse.ArgumentParser(add_help=False)
        self._add_variant_option(variants)
        self._variants = dict(variants.parse_known_args()[0].ft)
        self.parser = benchmark_parser(description, self._standard | self._variants)
        self._add_variant_option(self.parser)
        self.parser.add_argument("--steps", type=positive, default=steps, help=f"{steps} by default")
        if taken := self._standard.keys() & self._variants.keys():
            self.parser.error(f"--ft: {min(taken)} is a standard candidate; choose another name")
        if large:
            plain = f"lora-1x{step_rows}{'-bf16' if has_native_bf16() else ''}"
            self.parser.set_defaults(only=["ft-lora", f"trl-{plain}", f"torchtune-{plain}"])

    @staticmethod
    def _add_variant_option(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--ft",
            type=parse_variant,
            action="append",
            default=[],
            metavar='NAME="key=value ..."',
            help="also run ft-lora with these settings, or ft-full if one is `full-single`; "
            "a key in capitals is an environment variable; repeatable",
        )

    def run(self, workload: Workload, args: argparse.Namespace) -> None:
        chosen = {name: self._standard[name] for name in args.only if name in self._standard} | self._variants
        model_folder = ft_models.model_folder(workload.model)
        config = json.loads((model_folder / "config.json").read_text())
        rows = label_rows(workload.train, load_tokenizer(str(model_folder)))
        if len(rows) != args.steps * self._step_rows:
            self.parser.error(f"the data has {len(rows)} rows, too few for {args.steps} steps")

        runs = {}
        with tempfile.TemporaryDirectory() as folder:
            labelled = write_rows(Path(folder, "labelled.jsonl"), rows)
            longest = max(len(row["input_ids"]) for row in rows)
            commands = self._commands(chosen, workload, model_folder, labelled, longest)
            for group in groups({name: chosen[name] for name in commands}):
                samples: list[Sample] = []
                with sampling(samples) as sample:
                    finished = run_in_turns({name: commands[name] for name in group}, args.steps, sample)
                for name, run in finished.items():
                    kind = "int16" if run.summary.get("compute_dtype") == "int16" else "torch"
                    figures = {
                        "flops": training_flops(config, rows, None if chosen[name].trains_all else LORA_RANK),
                        "matmul_flops_per_s": average_rate(samples, kind),
                    }
                    runs[name] = Run(run.summary | figures, run.steps)
        publish(workload.title, runs, COLUMNS, ratios(runs, chosen), args.json)
        require_same_tokens(runs, sum(len(row["input_ids"]) for row in rows))

    def _commands(
        self,
        chosen: Mapping[str, Candidate],
        workload: Workload,
        model_folder: Path,
        labelled: Path,
        longest: int,
    ) -> dict[str, Command]:
        model, train = workload.model, workload.train
        python = torchtune_python() if any(each.library == "torchtune" for each in chosen.values()) else None
        commands: dict[str, Command] = {}
        for name, each in chosen.items():
            if each.library == "ft":
                data = [f"model={model}", f"dataset.path={train}", f"batch_size={self._step_rows}"]
                # The peers train on whole rows, where ft would split or cut those above its default length.
                data += [f"max_seq_len={longest}"] if longest > DEFAULT_MAX_SEQ_LEN else []
                recipe = "full-single" if each.trains_all else "lora-single"
                command = ft_command(recipe, *data, "shuffle=false", *each.arguments)
                commands[name] = InEnvironment(command, variables=each.variables)
            elif each.library == "trl":
                commands[name] = trl_command(*each.arguments, f"--model={model}", f"--train={train}")
            elif python:
                data = [f"--model={model_folder}", f"--train={labelled}"]
                commands[name] = InEnvironment(peer_command("torchtune_lora", *each.arguments, *data), python)
        return commands
