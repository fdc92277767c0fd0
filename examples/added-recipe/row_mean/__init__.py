"""`ft ls` imports this module, so it leaves torch to the one that it names."""

from ft_recipes import Recipe

RECIPE = Recipe(
    "row-mean",
    "LoRA in which a short answer counts as much as a long one",
    uses_lora=True,
    function="row_mean.objective:row_mean",
)
