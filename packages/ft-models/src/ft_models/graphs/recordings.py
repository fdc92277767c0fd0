"""A pass of one padded size, recorded once and replayed on new values, as a function that autograd can follow."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ft_models.graphs.capture import Recorder
from ft_models.graphs.padding import Capacity, Inputs, fill
from ft_models.graphs.work import Work

Results = list[Tensor | None]
"""The output, then the gradients of the hidden states and of each trained parameter."""


class WholePass:
    """One graph for forward, loss and backward. The gradients are ready with the loss, and backward scales them."""

    def __init__(self, work: Work, recorder: Recorder, capacity: Capacity, padded: Inputs) -> None:
        self.capacity, self._work, self._padded = capacity, work, padded

        def both() -> tuple[Tensor, Tensor | None]:
            loss = work.forward(padded)
            return loss.detach(), work.backward(padded, loss, None)

        self._replay, (self._loss, self._of_hidden) = recorder.record(both)

    def __call__(self, inputs: Inputs) -> Tensor:
        return _WithGradients.apply(self, inputs, inputs.hidden, *self._work.trained)

    def both(self, inputs: Inputs, _: Tensor | None = None) -> Results:
        self._padded.fill(inputs, self.capacity)
        self._replay()
        return [self._loss.clone(), _real(self._of_hidden, inputs.hidden), *self._work.gradients()]


class Blocks:
    """A graph for the blocks' forward and one for their backward, for a loss that cannot be recorded between them."""

    def __init__(self, work: Work, recorder: Recorder, capacity: Capacity, padded: Inputs) -> None:
        self.capacity, self._work, self._padded = capacity, work, padded
        self._grad = torch.zeros_like(padded.hidden)
        self._forward, output = recorder.record(lambda: work.forward(padded))
        self._backward, self._of_hidden = recorder.record(lambda: work.backward(padded, output, self._grad))
        self._output = output.detach()
        self.awaits_backward: object = None
        """The last forward's token. It must be cleared before another graph with the same memory runs."""

    def __call__(self, inputs: Inputs) -> Tensor:
        return _InTwoHalves.apply(self, inputs, inputs.hidden, *self._work.trained)

    def both(self, inputs: Inputs, grad: Tensor | None) -> Results:
        assert grad is not None
        return [self.forward(inputs), *self.backward(grad)]

    def forward(self, inputs: Inputs) -> Tensor:
        self._padded.fill(inputs, self.capacity)
        self._forward()
        return self._output[: len(inputs.hidden)].clone()

    def backward(self, grad: Tensor) -> Results:
        fill(self._grad, grad, 0)  # The padding's zero gradient keeps it out of every parameter's.
        self._backward()
        return [_real(self._of_hidden, grad), *self._work.gradients()]


def _real(padded: Tensor | None, like: Tensor) -> Tensor | None:
    return None if padded is None else padded[: len(like)].clone()


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: WholePass, inputs: Inputs, *_: Tensor) -> Tensor | None:
        loss, *ctx.gradients = recording.both(inputs)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("With CUDA graphs, the backward of a loss can run only once.")
        gradients, ctx.gradients = ctx.gradients, None
        present = [gradient for gradient in gradients if gradient is not None]
        # torch joins the products only if all tensors and the factor have one dtype.
        for dtype in {gradient.dtype for gradient in present}:
            torch._foreach_mul_([each for each in present if each.dtype == dtype], grad.to(dtype))
        return None, None, *gradients


class _InTwoHalves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Blocks, inputs: Inputs, *_: Tensor) -> Tensor:
        # Weakly, as an old loss may keep this context, and a recording holds all of a pass's memory.
        ctx.recording = weakref.ref(recording)
        ctx.token = recording.awaits_backward = object()
        return recording.forward(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (recording := ctx.recording()) is None or recording.awaits_backward is not ctx.token:
            raise RuntimeError(
                "With CUDA graphs, each forward needs its one backward before the next forward."
            )
        recording.awaits_backward = None
        return None, None, *recording.backward(grad)
