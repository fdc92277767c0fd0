"""The gated activations."""

from typing import Any

from torch import Tensor

from ft_kernels.cpu.library import address, all_fp32, call
from ft_kernels.cpu.matrix import matrix
from ft_kernels.memory import empty


def gated(gate: Tensor, up: Tensor, activation: str) -> Any:
    if not (all_fp32(gate, up) and gate.ndim == 2 and gate.shape == up.shape):
        return NotImplemented
    out = empty(gate)
    _run(gate, up, activation, None, out, None)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> Any:
    if not (all_fp32(grad, gate, up) and gate.ndim == 2 and grad.shape == gate.shape == up.shape):
        return NotImplemented
    of_gate, of_up = empty(gate), empty(gate)
    _run(gate, up, activation, grad.contiguous(), of_gate, of_up)
    return of_gate, of_up


def _run(gate: Tensor, up: Tensor, activation: str, *dense: Tensor | None) -> None:
    gates, ups = matrix(gate), matrix(up)
    call("ft_gated", gates.fields, ups.fields, *map(address, dense), activation != "silu")
