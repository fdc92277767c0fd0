"""Help with typing a config: shell completion and a JSON Schema for editors. Neither imports torch."""

import json
from collections.abc import Iterator
from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class

import ft_recipes

# Click's own script for bash ends `epochs=` with a space, and lets bash cut a word in two at its `=`.
_BASH = """\
_ft_complete() {
    local line=${COMP_LINE:0:COMP_POINT} words kind value
    local typed=${line##* }
    read -ra words <<<"${line% *}"
    COMPREPLY=()
    while IFS=, read -r kind value; do
        [[ $kind == plain ]] || continue
        [[ $typed == *=* && $COMP_WORDBREAKS == *=* ]] && value=${value#*=}
        COMPREPLY+=("$value")
    done < <(COMP_WORDS=$line COMP_CWORD=${#words[@]} _FT_COMPLETE=bash_complete "$1")
    [[ ${COMPREPLY[0]} == *[=.] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _ft_complete ft"""


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes SHELL complete ft's commands.

    \b
    eval "$(ft completion bash)"
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(
        _BASH if shell == "bash" else script(context.find_root().command, {}, "ft", "_FT_COMPLETE").source()
    )


@click.command()
def schema() -> None:
    """Print a JSON Schema of the config, for editors."""
    click.echo(json.dumps(config_schema(), indent=2))


def config_schema() -> dict[str, Any]:
    found = _for_editors(ft_recipes.Config.model_json_schema())
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **found, "title": "ft config"}


def _for_editors(node: Any) -> Any:
    """Nothing is required, since an override may supply it."""
    # pydantic keeps its own names for bounds that follow a validator.
    bounds = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
    if isinstance(node, dict):
        kept = {key: _for_editors(value) for key, value in node.items() if key not in ("required", *bounds)}
        return kept | {name: node[own] for own, name in bounds.items() if own in node}
    return [_for_editors(item) for item in node] if isinstance(node, list) else node


def complete_recipe(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return [name for name in ft_recipes.recipe_names() if name.startswith(typed)]


def complete_config(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    names = [CompletionItem(name) for name in ft_recipes.named_configs() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def complete_override(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    """Keys a section at a time, and after `=` the values of a key that has a fixed choice."""
    whole = config_schema()
    key, equals, _value = typed.partition("=")
    keys = dict(_keys(whole, whole["$defs"]))
    if equals:
        found = [f"{key}={value}" for value in keys.get(key, [])]
    else:
        depth = key.count(".")
        found = [
            ".".join(parts[: depth + 1]) + ("." if len(parts) > depth + 1 else "=")
            for parts in (known.split(".") for known in keys)
        ]
    return [each for each in dict.fromkeys(found) if each.startswith(typed)]


def _keys(section: dict[str, Any], definitions: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each dotted key, with the words that it takes."""
    for name, field in section["properties"].items():
        options = field.get("anyOf", [field])
        inner = [definitions[each["$ref"].rpartition("/")[2]] for each in options if "$ref" in each]
        for subsection in inner:
            yield from ((f"{name}.{key}", words) for key, words in _keys(subsection, definitions))
        if not inner:
            yield name, [word for option in options for word in _words(option)]


def _words(option: dict[str, Any]) -> list[str]:
    if option.get("type") == "boolean":
        return ["true", "false"]
    if "items" in option:
        return _words(option["items"])
    return [str(word) for word in option.get("enum", [option["const"]] if "const" in option else [])]
