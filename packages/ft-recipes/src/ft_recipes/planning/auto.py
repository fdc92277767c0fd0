"""Resolving a run's `auto` switches before its weights load."""

import dataclasses
import logging

import torch

import ft_memory
import ft_models
from ft_recipes.assembly import Assembly
from ft_recipes.config import Config
from ft_recipes.errors import DoesNotFit
from ft_recipes.mechanics import SWITCHES, Mechanics, activations_per_token
from ft_recipes.planning.answer import Untraceable, answer_apart
from ft_recipes.planning.budget import host_share, resident_bytes, run_budget
from ft_recipes.planning.costs import Costs
from ft_recipes.planning.question import Choice, Question
from ft_recipes.planning.workload import Workload
from ft_recipes.recipes import Recipe
from ft_recipes.results.samples import most_sampled_tokens
from ft_recipes.sizes import gib

logger = logging.getLogger(__name__)

# A gradient, two moments and a second copy of the gradient, all in fp32.
_MOST_BYTES_PER_TRAINED_WEIGHT = 16
_MOST_OVERHEAD = 2**30
_SMALLEST_HEAD, _MOST_LOGIT_ROWS, _BYTES_PER_SCORE = 64, 1024, 12


def resolve(
    recipe: Recipe,
    assembly: Assembly,
    architecture: ft_models.Architecture,
    base: Mechanics,
    workload: Workload,
) -> Mechanics:
    """The first process decides, for the process that has the least room. Raises DoesNotFit."""
    config, placement = assembly.setup.config, assembly.setup.placement
    question = Question(
        recipe,
        config,
        architecture,
        base,
        blocks=assembly.blocks,
        workload=workload,
        device_type=placement.device.type,
        budget=min(placement.exchange(run_budget(config, placement.device))),
        resident=max(placement.exchange(resident_bytes())),
        may_compile=all(placement.exchange(may_compile(config, architecture, placement.device))),
        shards=placement.world_size // placement.replicas,
        host_free=min(placement.exchange(host_share())),
        imagine=getattr(placement, "imagined", None),
    )
    outcome = placement.exchange(_decide(question, assembly) if placement.rank == 0 else None)[0]
    if not isinstance(outcome, Mechanics):
        raise outcome or AssertionError
    if outcome.compile and not base.compile and not all(placement.exchange(_compiles(placement.device))):
        logger.warning("torch.compile does not work on this machine, so the run goes on uncompiled.")
        return dataclasses.replace(outcome, compile=False)
    return outcome


def _compiles(device: torch.device) -> bool:
    """A compiler may be installed and still lack Python's headers, or support for this GPU."""
    try:
        torch.compile(lambda tensor: tensor + 1, fullgraph=True)(torch.ones(2, device=device))
    except Exception:
        return False
    return True


def may_compile(config: Config, architecture: ft_models.Architecture, device: torch.device | None) -> bool:
    """Another library's model may not compile whole. That compiled dropout draws alike is known only on a CPU."""
    return (
        config.compile == "auto"
        and isinstance(architecture, ft_models.ModelConfig)
        and not (config.lora and config.lora.dropout)
        and (device is None or ft_memory.compiles_bf16(device))
        and (device is None or (device.type in ("cpu", "cuda") and not ft_memory.missing_compiler(device)))
    )


def _decide(question: Question, assembly: Assembly) -> Mechanics | Exception:
    config, base, inputs = question.config, question.mechanics, assembly.setup.inputs
    if config.memory_budget and inputs and inputs.train.has_images:
        logger.warning("memory_budget does not count what images take. `ft profile` measures it.")
    if _generous_bound(question, assembly) <= question.budget:
        chosen = Costs(question).sped_up(base, fits=lambda _: True)
        if changed := changed_settings(base, chosen):
            logger.info("Chose %s, as the run is long enough to repay it.", " ".join(changed))
        return chosen
    if config.memory_budget is None and all(getattr(config, key) != "auto" for key in SWITCHES):
        return base
    try:
        choice = answer_apart(question)
    except DoesNotFit as error:
        return error
    except Untraceable as error:
        if config.memory_budget is not None:
            return Untraceable(
                f"memory_budget cannot take effect. {error} Remove it, and set the memory switches by hand."
            )
        logger.warning("%s Every `auto` switch is off.", error)
        return base
    logger.info(_announcement(question, choice))
    return choice.mechanics


def _generous_bound(question: Question, assembly: Assembly) -> int:
    """More than any trace would give, at no cost. It spares a small run the trace."""
    mechanics, architecture, setup = question.mechanics, question.architecture, assembly.setup
    parameters = [p for model in assembly.models for p in model.parameters()]
    held = sum(p.nbytes + p.requires_grad * p.numel() * _MOST_BYTES_PER_TRAINED_WEIGHT for p in parameters)
    workload = question.workload
    tokens = max(
        *(each.tokens for each in workload.passes(mechanics.micro_batch_tokens, mechanics.one_pass_tokens)),
        workload.held_out_pass(mechanics.micro_batch_tokens),
        most_sampled_tokens(question.config, mechanics, workload.longest_held_out),
    )
    checkpointed = 0 if question.config.selective_checkpointing else mechanics.checkpointed_blocks
    layers = architecture.num_hidden_layers
    kept = 2 * activations_per_token(architecture, max(0, checkpointed - question.blocks + layers))
    per_token = (kept + 2 * activations_per_token(architecture, layers)) * mechanics.compute_dtype.itemsize
    if isinstance(architecture, ft_models.ForeignConfig):  # It may keep every attention score and logit.
        scores = layers * architecture.hidden_size // _SMALLEST_HEAD * workload.longest_of_all
        per_token += _BYTES_PER_SCORE * scores
    logits = tokens if isinstance(architecture, ft_models.ForeignConfig) else min(tokens, _MOST_LOGIT_ROWS)
    logit_bytes = (1 + len(setup.frozen)) * _BYTES_PER_SCORE * logits * architecture.vocab_size
    return question.resident + _MOST_OVERHEAD + held + tokens * per_token + logit_bytes


def _announcement(question: Question, choice: Choice) -> str:
    changed = changed_settings(question.mechanics, choice.mechanics)
    chose = f"Chose {' '.join(changed)}" if changed else "No memory switch is needed"
    return f"{chose}: the predicted peak is {gib(choice.peak)} of {gib(question.budget)}."


def changed_settings(before: Mechanics, after: Mechanics) -> list[str]:
    old = before.settings()
    return [f"{key}={str(value).lower()}" for key, value in after.settings().items() if value != old[key]]
