"""The recipes and the shipped configs, by name. Importing this module does not import torch."""

import difflib
import importlib.metadata
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ft_recipes.errors import InputError
from ft_recipes.torchtune.recipe_names import own_name

if TYPE_CHECKING:
    from ft_recipes.objective import Objective
    from ft_recipes.setup import Setup

_NAMED = Path(__file__).parent / "named_configs"
_ENTRY_POINTS = "ft.recipes"


@dataclass(frozen=True)
class Recipe:
    """A name that ends in `-distributed` makes it run sharded."""

    name: str
    description: str
    uses_lora: bool
    """Whether it trains adapters when the config does not say."""
    function: str = "ft_recipes.objective:fine_tune"
    """The import path of a function from a `Setup` to an `Objective`."""
    lora_optional: bool = False
    """Whether the config may choose between adapters and all weights."""
    keys: tuple[str, ...] = ()
    """Which of teacher, distill, qat, dpo and options it reads. The others are refused."""
    pairs: bool = False
    """Whether its data is pairs of a chosen and a rejected answer."""
    lora_lr: float = 3e-4
    """The default `optimizer.lr` for AdamW when only adapters train."""
    full_lr: float = 2e-5
    """The same when the model's own weights train."""

    @property
    def distributed(self) -> bool:
        return self.name.endswith("-distributed")

    def load(self) -> Callable[["Setup"], "Objective"]:
        return pkgutil.resolve_name(self.function)


_METHODS = (
    Recipe("lora", "LoRA, QLoRA or DoRA", uses_lora=True),
    Recipe("full", "All weights", uses_lora=False),
    Recipe(
        "distill",
        "Distillation from a teacher",
        uses_lora=True,
        function="ft_recipes.methods.distill:distill",
        lora_optional=True,
        keys=("teacher", "distill"),
    ),
    Recipe(
        "qat",
        "Quantisation-aware training",
        uses_lora=False,
        function="ft_recipes.methods.qat:qat",
        lora_optional=True,
        keys=("qat",),
    ),
    Recipe(
        "dpo",
        "Direct preference optimisation",
        uses_lora=True,
        function="ft_recipes.methods.dpo:dpo",
        lora_optional=True,
        keys=("dpo",),
        pairs=True,
        lora_lr=5e-5,
        full_lr=1e-6,
    ),
)
RECIPES = {
    f"{method.name}-{where}": replace(
        method, name=f"{method.name}-{where}", description=method.description + words
    )
    for method in _METHODS
    for where, words in (("single", " on one device"), ("distributed", ", sharded over processes"))
}


def recipe_names() -> list[str]:
    """ft's own, then those that other packages add. It imports none of those packages."""
    return list(
        dict.fromkeys([*RECIPES, *sorted(importlib.metadata.entry_points(group=_ENTRY_POINTS).names)])
    )


def find_recipe(name: str) -> Recipe:
    """It takes torchtune's names too. Raises InputError."""
    name = own_name(name)
    if name in RECIPES:
        return RECIPES[name]
    for entry in importlib.metadata.entry_points(group=_ENTRY_POINTS, name=name):
        return _load_added(entry)
    likely = difflib.get_close_matches(name, recipe_names(), n=1)
    advice = f"Did you mean {likely[0]}?" if likely else f"The recipes are: {', '.join(recipe_names())}."
    raise InputError(f"{name!r} is not a recipe. {advice}")


def _load_added(entry: importlib.metadata.EntryPoint) -> Recipe:
    try:
        recipe = entry.load()
    except Exception as error:
        raise InputError(
            f"The recipe {entry.name} cannot be loaded from {entry.value} ({error}). Reinstall its package."
        ) from error
    if not isinstance(recipe, Recipe):
        raise InputError(f"The entry point {entry.name} = {entry.value} must name an ft_recipes.Recipe.")
    return replace(recipe, name=entry.name)


def named_configs() -> dict[str, Path]:
    """The configs that ship with ft, by name."""
    return {
        path.relative_to(_NAMED).with_suffix("").as_posix(): path for path in sorted(_NAMED.rglob("*.yaml"))
    }


def require_one_process(name: str, processes: int) -> None:
    if processes > 1:
        raise refuse_processes(name, f"and {processes} were asked for")


def refuse_processes(name: str, cause: str) -> InputError:
    """Several copies of a single-device recipe would each train alone, into the same folder."""
    twin = own_name(name).replace("-single", "-distributed")
    return InputError(f"{name} runs in one process, {cause}. Use {twin}.")
