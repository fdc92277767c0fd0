"""The commands that measure, export and report on a run. torch is imported only once one of them runs."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from ft_cli import options
from ft_cli.terminal import err, out, plain
from ft_recipes import InputError, user_path

if TYPE_CHECKING:
    from ft_recipes.results import Result

base_option = click.option(
    "--base", metavar="MODEL", help="The base model, if it is not where the run found it."
)
DTYPES = click.Choice(["auto", "bf16", "fp16", "fp32"])


def find(target: str, base: str | None, *, compared: bool = False) -> "Result":
    from ft_recipes.results import find_result

    result = find_result(target, base)
    if base and not (compared or result.adapter or result.step):
        raise InputError(f"--base has no effect here, since {target} is a whole model. Remove it.")
    return result


@click.command("eval")
@click.argument("target", metavar="RUN_OR_MODEL")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@base_option
@options.as_json
def evaluate(target: str, overrides: tuple[str, ...], base: str | None, as_json: bool) -> None:
    """Measure a run's result, an adapter or a model. With no keys, a run on its own held-out rows.

    \b
    ft eval runs/a dataset.path=test.jsonl      loss and perplexity
    ft eval runs/a exact_match=true limit=100   and generated answers
    ft eval runs/a tasks=hellaswag,arc_easy     lm-eval's tasks
    """
    from ft_recipes import inference

    config = inference.load_eval_config(overrides)
    # lm-eval and the tasks that it runs print to stdout.
    with contextlib.redirect_stdout(sys.stderr), _counting() as progress:
        figures = inference.evaluate(find(target, base), config, progress)
    if as_json:
        click.echo(json.dumps(figures))
        return
    lines = []
    if "loss" in figures:
        counts = f"{figures['target_tokens']:,} target tokens in {figures['examples']:,} examples"
        lines += [("Loss", f"{figures['loss']:.4f} over {counts}")]
        lines += [("Perplexity", f"{figures['perplexity'] or math.inf:,.3f}")]
    if "exact_match" in figures:
        lines += [("Exact match", f"{figures['exact_match']:.1%} of {len(figures['answers']):,} answers")]
    for task, metrics in figures.get("tasks", {}).items():
        lines += [(f"{task} {metric}", f"{value:.4f}") for metric, value in metrics.items()]
    width = max((len(label) for label, _ in lines), default=0)
    for label, text in lines:
        out.print(plain(f"{label:<{width}}  {text}"))


@contextlib.contextmanager
def _counting() -> Iterator[Callable[[str, int], None]]:
    status = err.status("")

    def show(what: str, done: int) -> None:
        if err.is_terminal:
            status.update(f"{what}: {done:,}")
            status.start()

    try:
        yield show
    finally:
        status.stop()


@click.command()
@click.argument("target", metavar="RUN")
@click.option("--format", "kind", type=click.Choice(["hf", "gguf"]), required=True)
@click.option("--output", metavar="PATH", required=True, help="A new folder; for gguf, also a new FILE.gguf.")
@click.option(
    "--quantize", type=click.Choice(["f16", "q8_0", "q4_0"], False), help="For gguf.  [default: f16]"
)
@click.option("--dtype", type=DTYPES, default="auto", help="For hf; auto follows the run.")
@click.option(
    "--base-weights",
    type=click.Choice(["trained", "original"]),
    default="trained",
    show_default=True,
    help="For QLoRA: merge into the decoded NF4 base, or into the original one.",
)
@base_option
def export(
    target: str, kind: str, output: str, quantize: str | None, dtype: str, base_weights: str, base: str | None
) -> None:
    """Write a run's result as one model: hf for transformers and vLLM, gguf for llama.cpp and Ollama."""
    if kind == "hf" and quantize is not None:
        raise InputError("--quantize is for --format gguf. For hf, --dtype chooses bf16, fp16 or fp32.")
    if kind == "gguf" and dtype != "auto":
        raise InputError("--dtype is for --format hf. For gguf, --quantize chooses f16, q8_0 or q4_0.")
    from ft_recipes.results.export import export_gguf, export_hf

    result, place = find(target, base), user_path(output)
    if kind == "hf":
        written = export_hf(result, place, dtype=dtype, base_weights=base_weights)
    else:
        written = export_gguf(result, place, quantize=quantize or "f16", base_weights=base_weights)
    for path in written:
        out.print(plain(path))


@click.command()
@click.argument("run")
def report(run: str) -> None:
    """Write RUN's report.html from its records so far. A run does this itself when it ends."""
    from ft_recipes.reporting import is_run, save_report

    folder = user_path(run)
    if not is_run(folder):
        raise InputError(f"{run} lacks config.yaml or metrics.jsonl. Name a run's output_dir.")
    try:
        out.print(plain(save_report(folder)))
    except OSError as error:
        raise InputError(
            f"The report of {run} cannot be made ({error}). Check the folder's permissions."
        ) from None


COMMANDS = (evaluate, export, report)
