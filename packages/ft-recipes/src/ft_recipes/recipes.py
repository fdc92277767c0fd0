"""The recipes and the shipped configs, by name. Importing this module does not import torch."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from ft_recipes.errors import InputError

_NAMED = Path(__file__).parent / "named_configs"


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    uses_lora: bool

    @property
    def distributed(self) -> bool:
        return self.name.endswith("-distributed")


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("lora-single", "LoRA, QLoRA or DoRA on one device", uses_lora=True),
        Recipe("lora-distributed", "LoRA, QLoRA or DoRA, sharded over processes", uses_lora=True),
        Recipe("full-single", "All weights on one device", uses_lora=False),
        Recipe("full-distributed", "All weights, sharded over processes", uses_lora=False),
    )
}


def named_configs() -> dict[str, Path]:
    """The configs that ship with ft, by name."""
    return {
        path.relative_to(_NAMED).with_suffix("").as_posix(): path for path in sorted(_NAMED.rglob("*.yaml"))
    }


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        likely = difflib.get_close_matches(name, RECIPES, n=1)
        advice = f"Did you mean {likely[0]}?" if likely else f"The recipes are: {', '.join(RECIPES)}."
        raise InputError(f"{name!r} is not a recipe. {advice}")
    return RECIPES[name]


def refuse_processes(name: str, processes: int) -> None:
    """Several copies of a single-device recipe would each train alone, into the same folder."""
    if processes > 1 and not find_recipe(name).distributed:
        twin = name.replace("-single", "-distributed")
        raise InputError(f"{name} runs in one process, and {processes} were asked for. Use {twin}.")
