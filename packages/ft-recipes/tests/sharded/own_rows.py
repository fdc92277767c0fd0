"""A loop in which each process gives its own rows, a loss of its own, and the samples that it drew."""

import json
import os
import sys
from pathlib import Path

import ft_recipes

model, folder = map(Path, sys.argv[1:])
rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
rows = [{"input": f"Say {number}.", "output": "ab" * number} for number in (1, 9, 4)][rank::processes]
trainer = ft_recipes.Trainer(model, lora=None, optimizer={"lr": 1e-2, "eps": 1e-3}, device="cpu")
samples = [answers[0] for answers in trainer.sample(rows, max_new_tokens=3, temperature=0)]
trainer.forward_backward(samples, loss=lambda each: sum(row.sum().square() for row in each))
trainer.forward_backward(rows)
loss = trainer.optim_step().loss
found = {
    row["input"]: [loss, *each.tolist()] for row, each in zip(rows, trainer.log_probs(rows), strict=True)
}
(folder / f"{processes}-{rank}.json").write_text(json.dumps(found))

# A whole run may follow in the same processes.
recipe = "lora-distributed" if processes > 1 else "lora-single"
rows = [{"input": "Hi", "output": "Hello"}] * 2
ft_recipes.train(
    recipe, model=model, dataset=rows, device="cpu", output_dir=folder / recipe, report_samples=0
)
