"""What a run needs that the trace of a step does not show."""

from ft_recipes.build.mechanics import optimizer_choice
from ft_recipes.build.setup import Setup
from ft_recipes.build.workload import Workload
from ft_recipes.errors import DoesNotFit, InputError
from ft_recipes.settings import Config
from ft_recipes.sizes import gib

# The wrapper's own copy of each weight that trains, its gradient and two moments.
_COPIES_OF_OFFLOADED_ADAMW = 4


def check_budget_applies(config: Config, workload: Workload) -> None:
    if config.memory_budget and workload.has_images:
        raise InputError(
            "memory_budget cannot be kept, since ft does not predict the memory that images take. Remove it. "
            "`ft profile` then measures what each setting needs."
        )


def offloaded_state_bytes(setup: Setup, device_type: str, shards: int) -> int:
    """The weights, gradients and optimizer state that one process keeps in the host's memory for its GPU."""
    config = setup.config
    if device_type == "cpu":
        return 0
    trained = [parameter for parameter in setup.model.parameters() if parameter.requires_grad]
    if config.optimizer.name == "cpu_offload_adamw":
        return _COPIES_OF_OFFLOADED_ADAMW * sum(parameter.nbytes for parameter in trained)
    if not (config.fsdp and config.fsdp.cpu_offload):
        return 0
    state = optimizer_choice(config).state_bytes("cpu")
    weights = sum(parameter.nbytes for model in setup.models for parameter in model.parameters())
    return round((weights + sum(p.nbytes + p.numel() * state[p.dtype] for p in trained)) / shards)


def check_host(config: Config, needed: int, free: int | None) -> None:
    """Most of it is pinned and cannot go to swap, so the system would kill the run without a word."""
    if free is not None and needed > free:
        key = "fsdp.cpu_offload=true" if config.fsdp else "optimizer.name=cpu_offload_adamw"
        raise DoesNotFit(
            f"{key} needs {gib(needed)} of the host's memory for each process, and {gib(free)} are free for each. "
            "Remove it, train fewer weights, or use a host with more memory."
        )
