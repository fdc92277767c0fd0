"""Quantisation-aware training: its keys, its rules and its recipe."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field

from ft_recipes.settings import Config, MethodSection, Recipe
from ft_recipes.settings.schema import Count


class QatConfig(MethodSection):
    scheme: Literal["int8_int4", "int4_weight"] = "int8_int4"
    group_size: Annotated[Count, Field(multiple_of=2)] = 32
    start_step: Count = 1

    rounds_weights = True

    def conflicts(self, config: Config) -> Iterator[str]:
        if config.float8:
            yield "float8 does not combine with QAT, which rounds the weights its own way. Remove it."

    def at_full_cost(self) -> Self:
        return self.model_copy(update={"start_step": 1})


RECIPE = Recipe(
    "qat",
    "Quantisation-aware training",
    uses_lora=False,
    function=f"{__name__}.objective:qat",
    lora_optional=True,
    keys=("qat",),
)
