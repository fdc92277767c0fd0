"""What ft needs to know of a recipe before it imports the recipe's code."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ft_recipes.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """A name that ends in `-distributed` makes it run sharded."""

    name: str
    description: str
    uses_lora: bool
    """Whether it trains adapters when the config does not say."""
    function: str = "ft_recipes.methods.sft:fine_tune"
    """The import path of a function from a `Setup` to an `Objective`."""
    lora_optional: bool = False
    """Whether the config may choose between adapters and all weights."""
    keys: tuple[str, ...] = ()
    """Which of `teacher`, `options` and the methods' sections it reads. The others are refused."""
    pairs: bool = False
    """Whether its data is pairs of a chosen and a rejected answer."""
    lora_lr: float = 3e-4
    """The default `optimizer.lr` for AdamW when only adapters train."""
    full_lr: float = 2e-5
    """The same when the model's own weights train."""

    @property
    def distributed(self) -> bool:
        return self.name.endswith("-distributed")

    def require_one_process(self, processes: int) -> None:
        if processes > 1 and not self.distributed:
            raise self.refusal_of_processes(f"and {processes} were asked for")

    def refusal_of_processes(self, cause: str) -> InputError:
        """Several copies of a single-device recipe would each train alone, into the same folder."""
        twin = self.name.replace("-single", "-distributed")
        return InputError(f"{self.name} runs in one process, {cause}. Use {twin}.")

    def load(self) -> Callable[[Any], Any]:
        return pkgutil.resolve_name(self.function)
