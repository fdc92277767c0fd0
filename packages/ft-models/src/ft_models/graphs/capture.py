"""A module's forward and backward, recorded once as two CUDA graphs and replayed on new values.

It has never run on a GPU.
"""

import contextlib
import gc
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Trial(NamedTuple):
    """One forward and backward: how long it took, and the norms of its output and of each gradient."""

    seconds: float
    norms: Tensor

    @classmethod
    def of(cls, run: Callable[[], Sequence[Tensor | None]]) -> "Trial":
        torch.cuda.synchronize()
        started = time.perf_counter()
        results = [result.detach() for result in run() if result is not None]
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        return cls(seconds, torch.stack(torch._foreach_norm(results, 2, dtype=torch.float32)))


class Passes:
    """Runs `module(hidden, *rest)` and its backward on stand-ins that share the trained parameters' memory.

    The parameters themselves may have hooks, or belong to an autograd graph on a stream that is not recorded.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.trained = list(trained.values())
        self._stand_ins: dict[str, Tensor] = {
            name: nn.Parameter(weight.detach()) for name, weight in trained.items()
        }

    def forward(self, hidden: Tensor, *rest: Any) -> Tensor:
        return torch.func.functional_call(self._module, self._stand_ins, (hidden, *rest), tie_weights=False)

    def backward(self, hidden: Tensor, output: Tensor, grad: Tensor) -> list[Tensor | None]:
        """The gradient of `hidden`, then those of the trained parameters."""
        inputs = [*([hidden] if hidden.requires_grad else []), *self._stand_ins.values()]
        return [*([] if hidden.requires_grad else [None]), *torch.autograd.grad(output, inputs, grad)]

    def both(self, grad: Tensor, hidden: Tensor, *rest: Any) -> list[Tensor | None]:
        output = self.forward(hidden, *rest)
        return [output, *self.backward(hidden, output, grad)]


class Recording:
    """Reads `hidden` and `rest` from the memory that they had when it was made. `hidden` may then be shorter."""

    def __init__(self, passes: Passes, stream: torch.cuda.Stream, hidden: Tensor, *rest: Any) -> None:
        self._trained, self._hidden, self._grad = passes.trained, hidden.detach(), torch.zeros_like(hidden)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Another thread may be copying a checkpoint off the device.
        options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}
        with _without_collection():
            with torch.cuda.graph(self._forward, **options):
                output = passes.forward(hidden, *rest)
            with torch.cuda.graph(self._backward, pool=self._forward.pool(), **options):
                self._gradients = passes.backward(hidden, output, self._grad)
        self._output = output.detach()
        self._turn = 0

    def __call__(self, hidden: Tensor) -> Tensor:
        return _Replayed.apply(self, hidden, *self._trained)

    def forward(self, hidden: Tensor) -> tuple[Tensor, int]:
        _fill(self._hidden, hidden)
        self._forward.replay()
        self._turn += 1
        return self._output[: len(hidden)].clone(), self._turn

    def backward(self, grad: Tensor, turn: int) -> list[Tensor | None]:
        """Copies of the gradients. A parameter would keep the graph's own memory, which the next replay overwrites."""
        if turn != self._turn:
            raise RuntimeError(
                "With CUDA graphs, each forward needs its one backward before the next forward."
            )
        self._turn += 1
        _fill(self._grad, grad)  # The padding's zero gradient keeps it out of every parameter's.
        self._backward.replay()
        of_hidden, *others = self._gradients
        copies = (
            torch._foreach_mul([gradient for gradient in others if gradient is not None], 1) if others else ()
        )
        return [None if of_hidden is None else of_hidden[: len(grad)].clone(), *copies]


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause garbage collection: freeing an old graph or kernel during a recording spoils it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _fill(padded: Tensor, values: Tensor) -> None:
    padded[: len(values)] = values
    padded[len(values) :] = 0


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, hidden: Tensor, *_: Tensor) -> Tensor:
        # Weakly, as an old loss may keep this context, and a recording holds all of a pass's memory.
        ctx.recording = weakref.ref(recording)
        output, ctx.turn = recording.forward(hidden)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (recording := ctx.recording()) is None:
            raise RuntimeError("The CUDA graphs of this forward were dropped before its backward.")
        return None, *recording.backward(grad, ctx.turn)
