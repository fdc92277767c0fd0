"""Distillation: its keys and its recipe."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ft_recipes.settings import MethodSection, Recipe
from ft_recipes.settings.schema import Positive


class DistillConfig(MethodSection):
    divergence: Literal["forward", "reverse"] = "forward"
    temperature: Positive = 1.0
    # The divergence's share of the loss. Cross-entropy has the rest.
    ratio: Annotated[Positive, Field(le=1)] = 0.5
    quantize_teacher: Literal["nf4"] | None = None

    @property
    def uses_nf4(self) -> bool:
        return self.quantize_teacher is not None

    def leaner(self) -> dict[str, Any]:
        return {} if self.uses_nf4 else {"quantize_teacher": "nf4"}


RECIPE = Recipe(
    "distill",
    "Distillation from a teacher",
    uses_lora=True,
    function=f"{__name__}.objective:distill",
    lora_optional=True,
    keys=("teacher", "distill"),
)
