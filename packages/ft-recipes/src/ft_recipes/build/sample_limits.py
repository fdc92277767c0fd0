"""The size of what a run generates, for its report and its metrics, which a plan must know too."""

from ft_recipes.build.mechanics import Mechanics
from ft_recipes.settings import Config

# A longer prompt would make its key-value cache, and not a training step, decide what a run needs.
LONGEST_PROMPT = 512
_MOST_NEW_TOKENS = 512
# The logits of so few answers are too small to plan for.
METRICS_BATCH = 16
_SMALLEST_METRICS_CACHE = 1024


def new_tokens(reference_tokens: int) -> int:
    """Room for an answer that is twice as long as the right one."""
    return min(2 * reference_tokens + 32, _MOST_NEW_TOKENS)


def sample_cache_tokens(config: Config, mechanics: Mechanics, longest_held_out: int) -> int:
    """In the cache at once, which holds the longest prompt with its answer. 0 if the run takes no samples."""
    taken = longest_held_out and config.report_samples and not (config.fsdp or mechanics.stream_weights)
    return min(longest_held_out, LONGEST_PROMPT) + new_tokens(longest_held_out) if taken else 0


def metric_new_tokens(config: Config, longest_held_out: int) -> int:
    """The most that any answer of `val_metrics` may have."""
    return config.val_max_new_tokens or 2 * longest_held_out + 256


def metric_cache_tokens(config: Config, longest_held_out: int) -> int:
    """Room for the longest prompt with its answer, and so for several usual ones. 0 without `val_metrics`."""
    longest = longest_held_out + metric_new_tokens(config, longest_held_out)
    return max(longest, _SMALLEST_METRICS_CACHE) if config.val_metrics and longest_held_out else 0


def most_sampled_tokens(config: Config, mechanics: Mechanics, longest_held_out: int) -> int:
    """In the cache at any time of the run."""
    return max(
        sample_cache_tokens(config, mechanics, longest_held_out),
        metric_cache_tokens(config, longest_held_out),
    )
