"""The learning rate of each step."""

import math

from ft_recipes.settings import Config


def learning_rate(config: Config, step: int, steps: int | None) -> float:
    """As in transformers and torchtune: warm-up starts from zero, and decay reaches it after the last of `steps`.

    With no last step, the rate does not decay.
    """
    peak, scheduler, done = config.optimizer.lr, config.lr_scheduler, step - 1
    assert peak is not None
    if done < scheduler.warmup_steps:
        return peak * done / scheduler.warmup_steps
    progress = (done - scheduler.warmup_steps) / (steps - scheduler.warmup_steps) if steps else 0
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * factors[scheduler.name]
