"""The size of the report's samples, which a plan must know too."""

from ft_recipes.build.mechanics import Mechanics
from ft_recipes.settings import Config

# A longer prompt would make its key-value cache, and not a training step, decide what a run needs.
LONGEST_PROMPT = 512
_MOST_NEW_TOKENS = 512


def new_tokens(reference_tokens: int) -> int:
    """Room for an answer that is twice as long as the right one."""
    return min(2 * reference_tokens + 32, _MOST_NEW_TOKENS)


def most_sampled_tokens(config: Config, mechanics: Mechanics, longest_held_out: int) -> int:
    """In the cache at once, which holds the longest prompt with its answer. 0 if the run takes no samples."""
    taken = longest_held_out and config.report_samples and not (config.fsdp or mechanics.stream_weights)
    return min(longest_held_out, LONGEST_PROMPT) + new_tokens(longest_held_out) if taken else 0
