"""The size of the report's samples, which a plan must know too."""

from ft_recipes.build.mechanics import Mechanics
from ft_recipes.settings import Config

# A longer prompt would make its key-value cache, and not a training step, decide what a run needs.
LONGEST_PROMPT = 512
NEW_TOKENS = 64


def most_sampled_tokens(config: Config, mechanics: Mechanics, longest_held_out: int) -> int:
    """In a prompt with its answer, for the plan. 0 if the run takes no samples."""
    taken = longest_held_out and config.report_samples and not (config.fsdp or mechanics.stream_weights)
    return min(longest_held_out, LONGEST_PROMPT) + NEW_TOKENS if taken else 0
