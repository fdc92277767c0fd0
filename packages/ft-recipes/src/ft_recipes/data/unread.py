"""Whether a row loses something by a column that is not read, and what the user can do about it."""

from collections.abc import Iterator
from typing import Any

from ft_recipes.data.columns import Layout, holds_answer, holds_images, holds_reasoning
from ft_recipes.data.messages import is_empty
from ft_recipes.data.records import check_limits, listed, quoted

# Anything shorter, such as the value of `reasoning_type` or `thinking_tokens`, only describes a reasoning.
_LONGEST_TAG = 20


def lost_column(values: dict[str, Any], layout: Layout, *, only_prompt: bool) -> str | None:
    """The unread column that matters most, of those that add something to this row. Raises BadRow."""
    for column in (*layout.needed, *layout.unused):
        value = values[column]
        if is_empty(value) or (only_prompt and holds_answer(column)) or _is_tag(column, value):
            continue
        if layout.format == "text" or holds_images(column) or not _is_repeat(column, values, layout):
            return column
    return None


def advice(column: str, layout: Layout) -> str:
    name = quoted(column)
    if holds_images(column):
        fix = "This model reads only text, so use a vision model for its images"
    elif holds_reasoning(column) and layout.format == "preference":
        fix = "If it is an answer's reasoning, give it as that turn's reasoning_content"
    elif holds_reasoning(column):
        fix = f"If it is the answer's reasoning, set column_map: {{reasoning: {name}}}"
    elif layout.format == "text" or holds_answer(column):
        prompt = layout.columns.get("text") or layout.columns["messages"]
        fix = f"If it is the answer, set column_map: {{input: {quoted(prompt)}, output: {name}}}"
    elif "messages" in layout.columns:
        fix = f"If the model should see it, write it into the turns, or set column_map: {{system: {name}}}"
    elif len(asking := [layout.columns[r] for r in ("instruction", "input") if r in layout.columns]) == 1:
        fix = f"To add it to the prompt, set column_map: {{instruction: {quoted(asking[0])}, input: {name}}}"
    else:
        fix = (
            "A prompt takes two columns, so choose them with column_map: {instruction: FIRST, input: SECOND}"
        )
    return (
        f"reading {listed(layout.columns.values())} and not {name}. {fix}. To do without it, set "
        f"ignore_columns: [{name}]."
    )


def _is_tag(column: str, value: Any) -> bool:
    return holds_reasoning(column) and len(str(value)) <= _LONGEST_TAG and " " not in str(value)


def _is_repeat(column: str, values: dict[str, Any], layout: Layout) -> bool:
    """Whether the columns that are read hold all of its text, as a prompt that quotes its context does."""
    for name in (column, *layout.columns.values()):
        check_limits(values[name], name)
    read = "\n".join(text for name in layout.columns.values() for text in _texts(values[name]))
    return all(text.strip() in read for text in _texts(values[column]))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
