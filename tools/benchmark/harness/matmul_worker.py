"""For each line of input, multiplies for that many seconds, and prints each shape's FLOP/s as a JSON line."""

import json
import sys
import time

import torch
from torch import Tensor

from tools.benchmark.harness.machine import has_native_bf16


def operands(dtype: torch.dtype) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Large products, laid out as in a linear layer's forward and as in its backward."""
    pairs = [
        (torch.randn(2048, 2048), torch.randn(2048, 2048)),
        (torch.randn(1024, 2048), torch.randn(4096, 2048).T),
        (torch.randn(4096, 1024), torch.randn(1536, 1024).T),
    ]
    return [(a.to(dtype), b.to(dtype), torch.zeros(len(a), b.shape[1], dtype=dtype)) for a, b in pairs]


def rate(a: Tensor, b: Tensor, out: Tensor, seconds: float) -> float:
    started, products, elapsed = time.perf_counter(), 0, 0.0
    while not products or elapsed < seconds:
        torch.mm(a, b, out=out)
        products, elapsed = products + 1, time.perf_counter() - started
    return 2 * a.numel() * b.shape[1] * products / elapsed


def main() -> None:
    # ft computes in bf16 only where that is native.
    shapes = operands(torch.bfloat16 if has_native_bf16() else torch.float32)
    for shape in shapes:
        rate(*shape, seconds=0)  # The first product allocates the library's buffers.
    for line in sys.stdin:
        print(json.dumps([rate(*shape, seconds=float(line) / len(shapes)) for shape in shapes]), flush=True)


if __name__ == "__main__":
    main()
