"""Trying fp16 against fp32 before a run relies on it."""

import contextlib
import dataclasses
import logging

import numpy as np
import torch
from torch import Tensor

import ft_memory
import ft_models
from ft_recipes.build.objective import Objective
from ft_recipes.data import Example
from ft_recipes.data.batches import MicroBatch, micro_batches
from ft_recipes.training.stepper import Stepper

logger = logging.getLogger(__name__)

# Fixed texts and the starting weights, so that a resumed run comes to the same verdict.
_TEXTS = (
    "The ferry leaves the harbour at seven, and reaches the island about two hours later if the sea is calm.",
    "To find the mean of 12, 7 and 20, add them up and divide by three, which gives 13.",
)
_MOST_TOKENS = 32
# The middle one of the scales that a step tries.
_LOSS_SCALE = 1 / 4
# Rounding alone moves SmolLM2's loss and gradients by up to about 1% on so few tokens.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.03, 0.1


def check_fp16(stepper: Stepper, tokenizer: ft_models.Tokenizer) -> None:
    """Switch the run to fp32 unless a short pass in fp16 follows it. Call it on every process."""
    most = min(_MOST_TOKENS, stepper.model.config.max_position_embeddings)
    documents = [np.array(tokenizer.encode(text)[:most]) for text in _TEXTS]
    (batch,) = micro_batches([[Example(ids, ids) for ids in documents]], 1, 0, 1)
    if fault := _fault(stepper, batch._replace(ids=ft_memory.send(batch.ids, stepper.placement.device))):
        logger.warning("In a short trial, fp16 %s. The run computes in fp32, which is slower.", fault)
        stepper.mechanics = dataclasses.replace(stepper.mechanics, compute_dtype=torch.float32)


def _fault(stepper: Stepper, batch: MicroBatch) -> str | None:
    wide = _loss_and_norms(stepper, batch, torch.float32)
    if not wide.isfinite().all():  # The first step will say what is wrong with this model.
        return None
    try:
        narrow = _loss_and_norms(stepper, batch, torch.float16)
    except RuntimeError as error:
        if stepper.placement.world_size > 1:  # The others are already waiting in a collective.
            raise
        return f"failed ({str(error).strip().partition(chr(10))[0][:200]})"
    if not narrow.isfinite().all():
        return "overflowed"
    for name, part, tolerance in (
        ("loss", slice(1), _LOSS_TOLERANCE),
        ("gradients", slice(1, None), _GRADIENT_TOLERANCE),
    ):
        difference = (narrow[part] - wide[part]).norm() / wide[part].norm()
        if difference > tolerance:
            return f"changed the {name} by {difference:.0%}"
    return None


def _loss_and_norms(stepper: Stepper, batch: MicroBatch, dtype: torch.dtype) -> Tensor:
    """The loss, then the norm of each parameter's gradient. All processes get the same."""
    model, placement = stepper.model, stepper.placement
    # Graphs for this one pass would take longer to compile than those of the run.
    eager = (
        torch.compiler.set_stance("force_eager") if stepper.mechanics.compile else contextlib.nullcontext()
    )
    model.eval()
    try:
        with (
            eager,
            stepper.mechanics.using_kernels(placement.device),
            torch.enable_grad(),
            ft_memory.computing_in(dtype),
        ):
            loss = Objective()(model, batch)
            if loss.requires_grad:  # Text does not reach an image encoder, which may be all that trains.
                (loss * _LOSS_SCALE).backward()
        squares = [ft_memory.squared_gradient_norm([p]) for p in model.parameters() if p.grad is not None]
    finally:
        model.zero_grad()
        model.train()
    own = torch.stack([each.to(placement.device) for each in (loss.detach().square(), *squares)])
    return placement.sum(own).sqrt().cpu()
