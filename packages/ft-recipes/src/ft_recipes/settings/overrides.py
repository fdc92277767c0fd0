"""`key=value` overrides, as the command line gives them."""

from typing import Any

from ft_recipes.errors import InputError
from ft_recipes.settings import yaml_text

# Taken as typed, since a path may hold anything that YAML gives a meaning to.
_TEXT_KEYS = {
    "model",
    "teacher",
    "chat_template",
    "output_dir",
    "path",
    "system_prompt",
    "image_dir",
    "data_dir",
    "sheet",
    "split",
    "subset",
    "delimiter",
    "val_answer_pattern",
}


def apply_override(settings: dict[str, Any], override: str) -> str:
    key, equals, text = override.partition("=")
    *parents, last = parts = key.strip().split(".")
    if not equals or not all(parts):
        raise InputError(f"{override!r} is not an override. Write key=value with no spaces, as in epochs=2.")
    literal = (last in _TEXT_KEYS or "column_map" in parents) and text not in ("", "null", "None")
    value = text if literal else yaml_text.parse(text, override)
    node: Any = settings
    for depth, part in enumerate(parts):
        slot: Any = part
        if isinstance(node, list):
            if not (part.isdecimal() and int(part) < len(node)):
                parent = ".".join(parts[:depth])
                raise InputError(
                    f"{override}: {parent} is a list of {len(node)}. Name an item, as in {parent}.0."
                )
            slot = int(part)
        elif not isinstance(node, dict):
            raise InputError(
                f"{override}: {'.'.join(parts[:depth])} is a single value, with no keys under it."
            )
        current = node[slot] if isinstance(node, list) else node.get(slot)
        if depth == len(parents):
            merges = isinstance(current, dict) and isinstance(value, dict) and part != "column_map"
            node[slot] = current | value if merges else value
        elif current is None:
            node[slot] = {}
        node = node[slot]
    return key.strip()
