"""Run by torchrun: many runs in one launch, since starting the processes takes longer than training."""

import json
import sys
from pathlib import Path

import ft_distributed
import ft_recipes

with ft_distributed.reporting():
    for recipe, overrides in json.loads(Path(sys.argv[1]).read_text()):
        config = ft_recipes.load_config(recipe, None, overrides)
        list(ft_recipes.Run(recipe, config, place=ft_distributed.Sharded).train())
