"""Stepping down when a step fails for what `auto` chose."""

import dataclasses
import logging
from pathlib import Path

import torch

import ft_memory
import ft_models
from ft_recipes.training.stepper import Stepper

logger = logging.getLogger(__name__)


def recover(
    stepper: Stepper, error: BaseException, tokens: int, *, longest_row: int, scratch_dir: Path
) -> bool:
    """Change the stepper so that a step whose largest pass had `tokens` may succeed, and say whether that was possible.

    With several processes it is not: the others are already waiting in a collective.
    """
    before, config = stepper.mechanics, stepper.config
    if stepper.placement.world_size > 1:
        return False
    if isinstance(error, torch.OutOfMemoryError):
        _step_down(stepper, tokens, longest_row, scratch_dir)
        cause = "ran out of memory"
    elif before.cuda_graphs and config.cuda_graphs == "auto" and isinstance(error, RuntimeError):
        ft_models.replay_blocks(stepper.model, enabled=False)
        stepper.mechanics = dataclasses.replace(before, cuda_graphs=False)
        cause = f"failed with CUDA graphs ({str(error).strip().partition(chr(10))[0][:200]})"
    elif before.compile and config.compile == "auto":
        # The compiler's errors have no common class. One that is not its doing comes again without it.
        torch.compiler.set_stance("force_eager")
        stepper.mechanics = dataclasses.replace(before, compile=False)
        cause = "could not be compiled"
    if stepper.mechanics == before:
        return False
    logger.warning("The step %s. Trying it again with %s.", cause, stepper.mechanics.changes_from(before))
    return True


def _step_down(stepper: Stepper, tokens: int, longest_row: int, scratch_dir: Path) -> None:
    now, config, blocks = stepper.mechanics, stepper.config, ft_memory.find_blocks(stepper.model)
    may_checkpoint = config.enable_activation_checkpointing == "auto" and config.checkpointed_blocks is None
    size = max(longest_row, tokens // 2)
    if now.cuda_graphs:  # A recording holds the memory of its largest pass.
        ft_models.replay_blocks(stepper.model, enabled=config.cuda_graphs is True, only_if_faster=False)
    if now.cuda_graphs and config.cuda_graphs == "auto":
        stepper.mechanics = dataclasses.replace(now, cuda_graphs=False)
    elif config.micro_batch_tokens == "auto" and size < min(tokens, now.one_pass_tokens):
        stepper.mechanics = dataclasses.replace(now, micro_batch_tokens=size, one_pass_tokens=size)
    elif may_checkpoint and now.checkpointed_blocks < len(blocks):
        ft_memory.checkpoint_blocks(blocks[now.checkpointed_blocks :], random=not now.cuda_graphs)
        stepper.mechanics = dataclasses.replace(now, checkpointed_blocks=len(blocks))
    elif config.enable_activation_offloading == "auto" and not (now.offloading or now.cuda_graphs):
        ft_memory.offload_activations(stepper.model, blocks, scratch_dir=scratch_dir)
        stepper.mechanics = dataclasses.replace(now, offloading=True)
