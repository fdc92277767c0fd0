"""What lora-single does, as a user would write it. It runs alone or under torchrun."""

import json
import sys
from pathlib import Path

import ft_recipes

model, data, folder = map(Path, sys.argv[1:])
rows = [json.loads(line) for line in data.read_text().splitlines()]
trainer = ft_recipes.Trainer(model, optimizer={"lr": 1e-2, "eps": 1e-3}, max_steps=3, device="cpu")
losses = []
for start in range(0, len(rows), 3):
    trainer.forward_backward(rows[start : start + 3])
    losses.append(trainer.optim_step().loss)
trainer.save(folder / "adapter")
(folder / "losses.json").write_text(json.dumps(losses))
