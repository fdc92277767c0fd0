"""What `ft eval` shows: the figures, each class and field, and a few wrong answers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from ft_cli.terminal import out, plain
from ft_recipes.metrics import SHARES, as_text, title_of

Figures = dict[str, Any]

_WRONG_SHOWN, _CONFUSIONS_SHOWN, _WIDEST_CONFUSION = 3, 10, 12
_LONGEST_LABEL, _LONGEST_TEXT = 32, 160
_NEVER, _NO_LABEL = "NEVER ANSWERED", "(no label)"


def show_figures(figures: Figures) -> None:
    _table(list(_compared(figures) if "base" in figures else _alone(figures)), header="base" in figures)
    if "classes" in figures:
        _table(list(_classes(figures)), header=True, gap=True)
        _confusion(figures["confusion"])
    if "fields" in figures:
        lines = [[_short(name), *_sides(figures, "fields", name, True)] for name in figures["fields"]]
        titles = ["Tuned", "Base", "Difference"] if "base" in figures else ["Accuracy"]
        _table([["Field", *titles], *lines], header=True, gap=True)
    if "answers" in figures:
        out.print(f"\nIn brackets are 95% confidence intervals, from {len(figures['answers']):,} answers.")
        _wrong_answers(figures["answers"])


def _alone(figures: Figures) -> Iterator[list[str]]:
    if "loss" in figures:
        counts = f"{figures['target_tokens']:,} target tokens in {figures['examples']:,} examples"
        yield ["Loss", f"{figures['loss']:.4f} over {counts}"]
        yield ["Perplexity", f"{figures['perplexity'] or math.inf:,.3f}"]
    for name, estimate in figures.get("metrics", {}).items():
        yield [title_of(name), _estimate(estimate, name in SHARES)]
    for task, metrics in figures.get("tasks", {}).items():
        yield from ([f"{task} {metric}", f"{value:.4f}"] for metric, value in metrics.items())


def _compared(figures: Figures) -> Iterator[list[str]]:
    def line(title: str, tuned: float, base: float | None) -> list[str]:
        return [title, f"{tuned:,.4f}", *([] if base is None else [f"{base:,.4f}", f"{tuned - base:+,.4f}"])]

    base = figures["base"]
    yield ["", "Tuned", "Base", "Difference"]
    if "loss" in figures:
        yield line("Loss", figures["loss"], base.get("loss"))
        yield line("Perplexity", figures["perplexity"] or math.inf, base.get("perplexity"))
    for name in figures.get("metrics", {}):
        yield [title_of(name), *_sides(figures, "metrics", name, name in SHARES)]
    for task, metrics in figures.get("tasks", {}).items():
        yield from (
            line(f"{task} {name}", value, base["tasks"][task].get(name)) for name, value in metrics.items()
        )


def _sides(figures: Figures, group: str, name: str, is_share: bool) -> list[str]:
    cells = [_estimate(figures[group][name], is_share)]
    if "base" in figures:
        cells += [_estimate(figures["base"][group][name], is_share)]
        cells += [_estimate(figures["difference"][group][name], is_share, sign="+")]
    return cells


def _estimate(estimate: Figures, is_share: bool, sign: str = "") -> str:
    value, low, high = (as_text(estimate[key], is_share, sign) for key in ("value", "low", "high"))
    return value if estimate["value"] is None else f"{value} ({low} to {high})".replace("% to", " to")


def _classes(figures: Figures) -> Iterator[list[str]]:
    table, compared = figures["confusion"], "base" in figures
    yield ["Class", "Rows", "Precision", "Recall", "F1", *(["Base F1"] if compared else [])]
    for label, counts, others in zip(table["labels"], table["counts"], table["no_label"], strict=True):
        own = figures["classes"][label]
        precision = _NEVER if own["precision"]["value"] is None else _estimate(own["precision"], True)
        line = [_short(label), f"{sum(counts) + others:,}", precision]
        line += [_estimate(own[key], True) for key in ("recall", "f1")]
        yield line + ([as_text(figures["base"]["classes"][label]["f1"]["value"], True)] if compared else [])


def _confusion(table: Figures) -> None:
    """Of many classes, only the commonest mistakes."""
    labels = [_short(label) for label in table["labels"]]
    answers = [*labels, _NO_LABEL]
    counts = [[*row, others] for row, others in zip(table["counts"], table["no_label"], strict=True)]
    if len(labels) <= _WIDEST_CONFUSION:
        lines = [[label, *(f"{count:,}" for count in row)] for label, row in zip(labels, counts, strict=True)]
        _table([["Reference \\ answer", *answers], *lines], header=True, gap=True)
        return
    mistakes = [
        (count, true, given)
        for true, row in enumerate(counts)
        for given, count in enumerate(row)
        if count and true != given
    ]
    commonest = sorted(mistakes, key=lambda each: -each[0])[:_CONFUSIONS_SHOWN]
    if commonest:
        lines = [[labels[true], answers[given], f"{count:,}"] for count, true, given in commonest]
        _table([["Reference", "Mistaken for", "Rows"], *lines], header=True, gap=True)


def _wrong_answers(answers: Sequence[Figures]) -> None:
    """By the built-in metrics or, without any, the lowest by the first function."""
    names = list(answers[0]["scores"])
    if built_in := [name for name in names if name in SHARES]:
        wrong = [each for each in answers if any(each["scores"][name] not in (1, None) for name in built_in)]
        heading = f"Wrong answers: {len(wrong):,}. The first:"
    else:
        score: Callable[[Figures], Any] = lambda each: each["scores"][names[0]]  # noqa: E731
        scored = sorted((each for each in answers if score(each) is not None), key=score)
        wrong = [each for each in scored if score(each) < score(scored[-1]) or score(each) <= 0]
        heading = f"The lowest by {plain(names[0])}:"
    if wrong:
        out.print(f"\n{heading}", style="bold")
    for each in wrong[:_WRONG_SHOWN]:
        answer = _short(each["generated"], _LONGEST_TEXT) + (" [cut]" if each["cut"] else "")
        out.print(plain(each["row"]), style="dim")
        prompt, reference = (_short(each[key], _LONGEST_TEXT) for key in ("prompt", "reference"))
        _table([["  Prompt", prompt], ["  Reference", reference], ["  Answer", answer]])


def _short(text: str, most: int = _LONGEST_LABEL) -> str:
    """On one line, and without its middle: an answer often ends with what matters."""
    text = text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return plain(text).replace("\n", "\\n") or "(empty)"


def _table(lines: list[list[str]], *, header: bool = False, gap: bool = False) -> None:
    """Never wrapped or cut to the terminal's width, which would hide figures."""
    lines = [list(map(plain, line)) for line in lines]
    widths = [
        max(cell_len(line[n]) for line in lines if n < len(line))
        for n in range(max(map(len, lines), default=0))
    ]
    if gap:
        out.print()
    for index, line in enumerate(lines):
        text = "  ".join(map(set_cell_size, line, widths)).rstrip()
        out.print(text, style="bold" if header and not index else "bold red" if _NEVER in line else None)
