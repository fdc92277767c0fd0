"""`ft predict`. torch is imported only once it runs."""

import contextlib
import csv
import datetime
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from ft_cli import options
from ft_cli.speaking_commands import prepare, speaks, template_kwargs
from ft_cli.terminal import err, out, plain
from ft_recipes import InputError, user_path

_SECONDS_BETWEEN_LINES = 10


@click.command()
@speaks
@click.argument("overrides", nargs=-1, metavar="dataset.path=FILE [KEY=VALUE]...")
@click.option("--output", metavar="FILE", required=True, help="Ends in .jsonl or .csv.")
@click.option("--choices", metavar="A,B,C", help="Score these labels, and give their probabilities.")
@click.option("--json-schema", metavar="FILE", help="Hold each answer to this JSON Schema.")
@click.option("--raw", is_flag=True, help="Continue each prompt as plain text, with no chat template.")
@options.as_json
def predict(
    overrides: tuple[str, ...],
    output: str,
    choices: str | None,
    json_schema: str | None,
    system: str | None,
    raw: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Answer every row of a file. If it is stopped, the same command goes on where it was.

    \b
    ft predict runs/a dataset.path=prompts.csv --output answers.csv
    ft predict runs/a dataset.path=reviews.jsonl --output labels.jsonl --choices good,bad
    """
    from ft_recipes import inference

    config = inference.load_predict_config(overrides)
    dataset = config.dataset.model_dump(exclude_unset=True)
    if system is not None and "system_prompt" in dataset:
        raise InputError("--system and dataset.system_prompt are the same setting. Keep one of them.")
    if system is not None:
        dataset["system_prompt"] = system
    for_chats = (settings["tools"], settings["chat_template_kwargs"], config.chat_template)
    if raw and (dataset.get("system_prompt") or any(value is not None for value in for_chats)):
        raise InputError(
            "--raw leaves no place for --system, --tools, chat_template or its arguments. Keep one of them."
        )
    schema = None if json_schema is None else inference.read_schema_file(user_path(json_schema))
    speakers, sampling = prepare(**settings, chat_template=config.chat_template)
    switch = speakers["tuned"].tokenizer.thinking_switch
    if (choices or json_schema) and template_kwargs(settings["chat_template_kwargs"]).get(
        switch or ""
    ) is True:
        raise InputError(f"--choices and --json-schema leave no room for a thought. Remove {switch}.")
    with _progress() as progress:
        counts = inference.predict(
            speakers["tuned"],
            dataset | ({"system_prompt": ""} if raw else {}),
            output,
            sampling=sampling,
            choices=() if choices is None else _labels(choices),
            json_schema=schema,
            raw=raw,
            base=speakers.get("base"),
            batch_size=config.batch_size,
            progress=progress,
        )
    if as_json:
        click.echo(json.dumps(counts))
    elif counts["written"]:
        skipped = f", {counts['skipped']:,} of them skipped" if counts["skipped"] else ""
        out.print(plain(f"{counts['output']} has all {counts['rows']:,} rows{skipped}."))
    else:
        out.print(plain(f"{counts['output']} already has all {counts['rows']:,} rows."))


def _labels(text: str) -> list[str]:
    """As a line of CSV, so that a label in quotation marks may hold a comma."""
    try:
        return [label.strip() for label in next(csv.reader([text], skipinitialspace=True, strict=True))] or [
            ""
        ]
    except csv.Error as error:
        raise InputError(
            f"""--choices cannot be read ({error}). Write it as in 'yes,no,"yes, but"'."""
        ) from None


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int | None], None]]:
    """One line that changes on a terminal; in a log, a line every few seconds."""
    status, shown = err.status(""), time.monotonic()
    first: tuple[int, float] | None = None

    def show(done: int, total: int | None) -> None:
        nonlocal first, shown
        now, text = time.monotonic(), f"Checking the rows: {done:,}"
        is_due = now - shown > _SECONDS_BETWEEN_LINES
        if total is not None:
            is_due = is_due or first is None or done == total
            first, text = first or (done, now), f"{done:,}/{total:,} rows"
            if done > first[0] and now > first[1]:
                rate = (done - first[0]) / (now - first[1])
                text += (
                    f"  {rate:,.1f} rows/s  {datetime.timedelta(seconds=round((total - done) / rate))} left"
                )
        if err.is_terminal:
            status.update(text)
            status.start()
        elif is_due:
            err.print(text)
            shown = now

    try:
        yield show
    finally:
        status.stop()
