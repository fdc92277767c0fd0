"""ft-memory's products with one plain weight: forward, the input's gradient and the weight's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ft_kernels import state
from ft_kernels.cpu import products
from ft_kernels.cpu.library import all_fp32
from ft_kernels.cpu.matrix import is_plain, matrix
from ft_kernels.cpu.products import Sum
from ft_kernels.memory import empty


def project_into(x: Tensor, weight: Tensor, out: Tensor) -> Any:
    if not (products.takes(len(x)) and all_fp32(x, out) and is_plain(weight) and out.stride(1) == 1):
        return NotImplemented
    return products.forward([Sum(matrix(out), [(matrix(x), matrix(weight))])])


def input_gradient_into(grad: Tensor, weight: Tensor, out: Tensor) -> Any:
    if not (state.int16() and all_fp32(grad, out) and is_plain(weight) and out.stride(1) == 1):
        return NotImplemented
    return products.in_int16([Sum(matrix(out), [(matrix(grad), matrix(weight).T)])])


def weight_gradient_into(grad: Tensor, x: Tensor, out: Tensor, add: bool) -> Any:
    writable = out.dtype in (torch.float32, torch.bfloat16) and out.stride(1) == 1
    if not (state.int16() and all_fp32(grad, x) and writable):
        return NotImplemented
    return products.in_int16([Sum(matrix(out), [(matrix(grad).T, matrix(x).T)], add=add)])


def linear(x: Tensor, weight: Tensor) -> Any:
    return _filled(project_into, x, weight, empty(x, len(x), len(weight)))


def input_gradient(grad: Tensor, weight: Tensor) -> Any:
    return _filled(input_gradient_into, grad, weight, empty(grad, len(grad), weight.shape[1]))


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    return _filled(weight_gradient_into, grad, x, empty(weight), False)


def _filled(kernel: Callable[..., Any], first: Tensor, second: Tensor, out: Tensor, *more: bool) -> Any:
    return NotImplemented if kernel(first, second, out, *more) is NotImplemented else out
