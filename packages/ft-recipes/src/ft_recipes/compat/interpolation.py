"""`${key}`, `${.sibling}` and `${oc.env:NAME,default}` in a config's values."""

import os
import re
from typing import Any

from ft_recipes.errors import InputError

_REFERENCE = re.compile(r"(?<!\\)\$\{([^${}]*)\}")
# References to references can multiply without end.
_MOST_VALUES, _LONGEST_TEXT = 20_000, 100_000

Place = tuple[Any, ...]


def resolve(tree: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The tree with its references replaced, and the top-level keys that were referred to."""
    resolver = _Resolver(tree)
    try:
        return resolver.value(tree, (), ()), resolver.used
    except RecursionError:
        raise InputError("The config's ${...} references expand too far. Write their values out.") from None


class _Resolver:
    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree, self._values = tree, 0
        self.used: set[str] = set()

    def value(self, node: Any, place: Place, waiting: tuple[Place, ...]) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise RecursionError
        if isinstance(node, dict):
            return {key: self.value(child, (*place, key), waiting) for key, child in node.items()}
        if isinstance(node, list):
            return [self.value(child, (*place, index), waiting) for index, child in enumerate(node)]
        if not isinstance(node, str):
            return node
        if node == "???":
            raise InputError(f"{_dotted(place)} is ???, so it must be given. Add {_dotted(place)}=...")
        if place in waiting:
            raise InputError(f"{_dotted(place)} refers to itself through {node}. Write its value out.")
        if re.search(r"(?<!\\)\$\{", _REFERENCE.sub("", node)):
            raise InputError(f"{_dotted(place)}: {node} has a nested or unclosed ${{. Write its value out.")
        if whole := _REFERENCE.fullmatch(node):
            return self._look_up(whole[1], place, waiting)
        text = _REFERENCE.sub(lambda found: str(self._look_up(found[1], place, waiting)), node)
        if len(text) > _LONGEST_TEXT:
            raise RecursionError
        return text.replace("\\${", "${")

    def _look_up(self, reference: str, place: Place, waiting: tuple[Place, ...]) -> Any:
        reference = reference.strip()
        if ":" in reference:
            return _from_environment(reference, place)
        name = reference.lstrip(".")
        climb = len(reference) - len(name)
        target: list[Any] = [*(place[:-climb] if climb else ()), *re.findall(r"[^.\[\]]+", name)]
        node: Any = self._tree
        for depth, part in enumerate(target):
            if isinstance(node, str):
                node = self.value(node, tuple(target[:depth]), (*waiting, place))
            if isinstance(node, list) and str(part).isdecimal() and int(part) < len(node):
                target[depth] = int(part)
            elif not (isinstance(node, dict) and part in node):
                raise InputError(
                    f"{_dotted(place)} refers to ${{{reference}}}, which is not set. Set {name}=..."
                )
            node = node[target[depth]]
        self.used.update(target[:1])
        return self.value(node, tuple(target), (*waiting, place))


def _from_environment(reference: str, place: Place) -> str | None:
    resolver, _, arguments = reference.partition(":")
    if resolver != "oc.env":
        raise InputError(
            f"{_dotted(place)} uses the resolver {resolver}; only oc.env is known. Write its value out."
        )
    name, has_default, default = (part.strip() for part in arguments.partition(","))
    if name in os.environ:
        return os.environ[name]
    if not has_default:
        raise InputError(f"{_dotted(place)} needs the environment variable {name}. Set it.")
    return None if default == "null" else default.strip("'\"")


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))
