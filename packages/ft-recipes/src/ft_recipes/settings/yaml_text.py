"""YAML as people mean it: `1e-4` is a number, `None` is null, and `007`, `no` and dates stay text."""

import re
from typing import Any, ClassVar

import yaml

from ft_recipes.errors import InputError

_MOST_NODES = 100_000
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either this loader or a standard one would take for something else."""


for _tag, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse(text: str | bytes, source: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader), [_MOST_NODES])
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark and isinstance(text, bytes) else ""
        raise InputError(
            f"{source}{line}: {error.problem}. Check the YAML's brackets, quotes and indentation."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not YAML in UTF-8 or UTF-16 ({str(error).splitlines()[0]}).") from None
    except RecursionError:
        raise InputError(
            f"{source} is nested too deeply or refers to itself. Write its values out."
        ) from None


def _unshared(value: Any, budget: list[int]) -> Any:
    """A copy in which aliases are separate values, so that overriding one leaves the others."""
    budget[0] -= 1
    if budget[0] < 0:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _unshared(child, budget) for key, child in value.items()}
    return [_unshared(child, budget) for child in value] if isinstance(value, list) else value


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
