"""The gated activations, in one pass each way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ft_kernels.gpu.launching import launch, takes

_BLOCK = 1024


def gated(gate: Tensor, up: Tensor, activation: str) -> Any:
    if not _takes(gate, up):
        return NotImplemented
    out = gate.new_empty(gate.shape)
    launch(_forward, _grid(gate), gate, up, out, *_layout(gate), GELU=activation != "silu", BLOCK=_BLOCK)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> Any:
    if not (_takes(gate, up) and takes(grad, gate)):
        return NotImplemented
    of_gate, of_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    tensors = grad.contiguous(), gate, up, of_gate, of_up
    launch(_backward, _grid(gate), *tensors, *_layout(gate), GELU=activation != "silu", BLOCK=_BLOCK)
    return of_gate, of_up


def _takes(gate: Tensor, up: Tensor) -> bool:
    """The two may be the halves of one matrix."""
    return takes(gate, up) and gate.ndim == 2 and gate.stride() == up.stride() and gate.stride(1) == 1


def _layout(gate: Tensor) -> tuple[int, int]:
    return gate.shape[1], gate.stride(0)


def _grid(gate: Tensor) -> tuple[int, int]:
    return len(gate), triton.cdiv(gate.shape[1], _BLOCK)


@triton.jit
def _places(width: int, stride: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets in the inputs and in a dense matrix, and which of them exist."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return row * stride + columns, row * width + columns, columns < width


@triton.jit
def _opening(x: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both activations are x sigmoid(z), each with its own z. Returns that sigmoid, and dz/dx."""
    z, steepness = x, 1.0
    if GELU:
        # 1 + tanh(u) is 2 sigmoid(2u), and the first number is 2 sqrt(2 / pi).
        z, steepness = 1.5957691216 * x * (1 + 0.044715 * x * x), 1.5957691216 * (1 + 0.134145 * x * x)
    return tl.sigmoid(z), steepness


@triton.jit
def _forward(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    width: int,
    stride: int,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    given, dense, inside = _places(width, stride, BLOCK)
    x = tl.load(gate + given, inside, 0.0).to(tl.float32)
    opening, _ = _opening(x, GELU)
    tl.store(out + dense, x * opening * tl.load(up + given, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    of_gate: tl.tensor,
    of_up: tl.tensor,
    width: int,
    stride: int,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    given, dense, inside = _places(width, stride, BLOCK)
    x = tl.load(gate + given, inside, 0.0).to(tl.float32)
    arriving = tl.load(grad + dense, inside, 0.0).to(tl.float32)
    opening, steepness = _opening(x, GELU)
    slope = opening + x * opening * (1 - opening) * steepness
    tl.store(of_gate + dense, arriving * slope * tl.load(up + given, inside, 0.0).to(tl.float32), inside)
    tl.store(of_up + dense, arriving * x * opening, inside)
