"""How much memory a process may use."""

import logging
import os

import psutil
import torch

from ft_recipes.machine.environment import free_host_memory
from ft_recipes.settings import Config
from ft_recipes.sizes import gib

logger = logging.getLogger(__name__)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def host_share(processes_here: int | None = None) -> int:
    """The host's free memory, for each of the run's processes on it."""
    return free_host_memory() // (processes_here or int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def free_for_run(device: torch.device, processes_here: int | None = None) -> int:
    """What is free on the device, and what this process already holds of it."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device)
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), free_host_memory())
    return host_share(processes_here) + resident_bytes()


def run_budget(config: Config, device: torch.device) -> int:
    """A budget that is given holds even above what is free: there may be swap, or room may be made."""
    free = free_for_run(device)
    if config.budget_bytes is not None and config.budget_bytes > free:
        logger.warning("memory_budget=%s is more than the %s that are free.", config.memory_budget, gib(free))
    return config.budget_bytes or free
