"""The five operators of RMSNorm and RoPE, as cases of the one forward and one backward that each device has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ft_kernels.memory import empty


class Steps(NamedTuple):
    """The norm, if there is a `weight`, and then RoPE, if there are angles."""

    cos: Tensor | None
    sin: Tensor | None
    weight: Tensor | None
    eps: float
    offset: float

    def dense(self) -> "Steps":
        return Steps(_dense(self.cos), _dense(self.sin), _dense(self.weight), self.eps, self.offset)


@dataclass(frozen=True)
class NormKernels:
    takes: Callable[[Tensor, Steps], bool]
    forward: Callable[[Tensor, Tensor | None, Steps, Tensor, Tensor | None], None]
    """Of hidden, addend and steps. It fills the next tensor with the result, and the last with the sum."""
    backward: Callable[[Tensor, Tensor | None, Tensor | None, Steps, Tensor, bool], Tensor | None]
    """Of grad, of_stream, hidden and steps. If the weight trains, it returns rows that add up to its gradient."""

    def rms_norm(self, hidden: Tensor, *settings: Any) -> Any:
        return self.rotate(hidden, None, None, *settings)

    def rotate(self, heads: Tensor, *settings: Any) -> Any:
        steps = Steps(*settings).dense()
        if not self._takes(steps, heads):
            return NotImplemented
        out = empty(heads)
        self.forward(heads.contiguous(), None, steps, out, None)
        return out

    def add_rms_norm(self, hidden: Tensor, addend: Tensor, *settings: Any) -> Any:
        steps = Steps(None, None, *settings).dense()
        if not self._takes(steps, hidden, addend):
            return NotImplemented
        out, stream = empty(hidden), empty(hidden)
        self.forward(hidden.contiguous(), addend.contiguous(), steps, out, stream)
        return out, stream

    def rms_norm_backward(
        self, grad: Tensor, of_stream: Tensor | None, hidden: Tensor, *settings: Any
    ) -> Any:
        return self._gradients(grad, of_stream, hidden, Steps(None, None, *settings[:-1]), settings[-1])

    def rotate_backward(self, grad: Tensor, heads: Tensor | None, *settings: Any) -> Any:
        return self._gradients(grad, None, heads, Steps(*settings[:-1]), settings[-1])

    def _gradients(
        self, grad: Tensor, of_stream: Tensor | None, hidden: Tensor | None, steps: Steps, trains: bool
    ) -> Any:
        if not self._takes(steps, grad, of_stream, hidden):
            return NotImplemented
        out, like = empty(grad), grad if steps.weight is None else steps.weight
        sums = self.backward(grad.contiguous(), _dense(of_stream), _dense(hidden), steps.dense(), out, trains)
        return out, like.new_empty(0) if sums is None else sums.sum(0).to(like.dtype)

    def _takes(self, steps: Steps, first: Tensor, *others: Tensor | None) -> bool:
        """The kernels broadcast nothing, so each size must be the one that they will read."""
        cos, sin, weight = steps.cos, steps.sin, steps.weight
        if cos is not None and sin is not None:
            angles = len(first), 1, min(cos.shape[-1], first.shape[-1] // 2)
            if not (first.ndim == 3 and cos.shape == sin.shape == angles):
                return False
        alike = all(
            other is None or (other.shape, other.dtype) == (first.shape, first.dtype) for other in others
        )
        fits = weight is None or weight.shape == first.shape[-1:]
        return alike and fits and first.numel() > 0 and self.takes(first, steps)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
