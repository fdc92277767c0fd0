"""Rotary position embeddings: their settings, their angles and the rotation."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ft_models.errors import ModelError

_KINDS = ("default", "linear", "llama3", "dynamic")


@dataclass(frozen=True)
class Rope:
    """Frequencies are slowed by `factor`: all of them, or with a `band` only those below it."""

    theta: float
    factor: float = 1.0
    # In turns per position. Inside the band the slowing fades out linearly.
    band: tuple[float, float] | None = None

    def tables(self, positions: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, shaped (tokens, 1, head_dim / 2). In fp32: bf16 cannot count past 256."""
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device) / head_dim
        frequencies = 1.0 / self.theta**exponents
        slowed = frequencies / self.factor
        if self.band is not None:
            low, high = self.band
            slowed = slowed.lerp(frequencies, ((frequencies / math.tau - low) / (high - low)).clamp(0, 1))
        angles = positions.float()[:, None, None] * slowed
        return angles.cos(), angles.sin()


def read_rope(settings: dict[str, Any], max_positions: int) -> Rope:
    """Read either spelling: `rope_theta` with `rope_scaling`, or `rope_parameters`."""
    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.get(section, {}), dict):
        raise ModelError(f"{section} must be an object, not {settings[section]!r}.")
    given = {
        "rope_theta": settings.get("rope_theta", 10000.0),
        "partial_rotary_factor": settings.get("partial_rotary_factor", 1),
        "original_max_position_embeddings": max_positions,
        **settings.get(section, {}),
    }

    def number(key: str) -> float:
        value = given.get(key)
        if not isinstance(value, int | float) or value <= 0:
            raise ModelError(f"{section}.{key} must be a positive number, not {value!r}.")
        return float(value)

    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in _KINDS:
        raise ModelError(f"{section} of kind {kind!r} is not supported. Supported: {', '.join(_KINDS)}.")
    if number("partial_rotary_factor") != 1:
        raise ModelError("partial_rotary_factor other than 1 is not supported.")
    if kind == "linear":
        return Rope(number("rope_theta"), number("factor"))
    if kind == "llama3":
        context = number("original_max_position_embeddings")
        band = number("low_freq_factor") / context, number("high_freq_factor") / context
        return Rope(number("rope_theta"), number("factor"), band)
    # Dynamic scaling starts only past max_position_embeddings, where the model refuses to go.
    return Rope(number("rope_theta"))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate (tokens, heads, head_dim), pairing element i with element i + head_dim / 2."""
    return _Rotation.apply(heads, cos, sin)


def _turn(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    halves = heads.unflatten(-1, (2, -1))
    turned = halves * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
    turned[..., 1, :].addcmul_(halves[..., 0, :], sin)
    return turned.flatten(-2)


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, which costs a third of autograd's copies."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, -sin), None, None
