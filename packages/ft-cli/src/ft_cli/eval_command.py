"""`ft eval`. torch is imported only once it runs."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator

import click

from ft_cli import options
from ft_cli.eval_view import show_figures
from ft_cli.result_commands import base_option, find
from ft_cli.terminal import err, plain
from ft_recipes import user_path


@click.command("eval")
@click.argument("target", metavar="RUN_OR_MODEL")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--compare", is_flag=True, help="Measure the base model too, and show the difference.")
@click.option(
    "--output", metavar="FILE", help="A .jsonl or .csv file for every row's prompt, answer and scores."
)
@base_option
@options.as_json
def evaluate(
    target: str,
    overrides: tuple[str, ...],
    compare: bool,
    output: str | None,
    base: str | None,
    as_json: bool,
) -> None:
    """Measure a run's result, an adapter or a model. With no keys, a run on its own held-out rows.

    \b
    ft eval runs/a dataset.path=test.jsonl      loss and perplexity
    ft eval runs/a metrics=f1 limit=100         and generated answers
    ft eval runs/a tasks=hellaswag,arc_easy     lm-eval's tasks

    The metrics are exact_match, f1 for labels, json for records, and FILE.py:FUNCTION for your own.
    """
    from ft_recipes import inference

    config = inference.load_eval_config(overrides)
    result, file = find(target, base, compared=compare), None if output is None else user_path(output)
    # lm-eval, its tasks and a user's function may print to stdout.
    with contextlib.redirect_stdout(sys.stderr), _counting() as progress:
        figures = inference.evaluate(result, config, progress, compare=compare, output=file)
    if as_json:
        click.echo(json.dumps(figures))
    else:
        show_figures(figures)
    if file:
        err.print(f"Wrote {len(figures['answers']):,} rows to {plain(file)}.")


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
