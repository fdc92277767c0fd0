"""A mixture of SwiGLU experts, with transformers' parameter names and shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ft_models.decoder.spec import Mixture
from ft_models.ops.experts import routed_experts


class Router(nn.Module):
    """Not an `nn.Linear`, so that adapters and quantisation for all linear layers leave the routing alone."""

    def __init__(self, hidden_size: int, mixture: Mixture, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _random(mixture.count, hidden_size, dtype=dtype)
        self.per_token, self.normalised = mixture.per_token, mixture.normalised

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's shares, in fp32, and the experts that get them."""
        logits = F.linear(hidden, self.weight.to(hidden.dtype))
        shares, chosen = logits.softmax(-1, dtype=torch.float32).topk(self.per_token)
        return shares / shares.sum(-1, keepdim=True) if self.normalised else shares, chosen


class Experts(nn.Module):
    """Holds each projection as a stack of matrices, one for each expert.

    A quantiser may store a stack as several parameters, named by the stack and `stack_suffixes`, and name in
    `stack_decoder` an operator `(Tensor[] parts, int columns, ScalarType dtype)` that gives one matrix back.
    """

    stacks = ("gate_up_proj", "down_proj")
    stack_suffixes: tuple[str, ...] = ("",)
    stack_decoder: str | None = None

    def __init__(self, hidden_size: int, mixture: Mixture, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate_up_proj = _random(mixture.count, 2 * mixture.intermediate_size, hidden_size, dtype=dtype)
        self.down_proj = _random(mixture.count, hidden_size, mixture.intermediate_size, dtype=dtype)

    def forward(self, hidden: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
        stored = [getattr(self, stack + suffix) for stack in self.stacks for suffix in self.stack_suffixes]
        return routed_experts(hidden, shares, chosen, stored, self.stack_decoder)


class SparseMLP(nn.Module):
    def __init__(self, hidden_size: int, mixture: Mixture, dtype: torch.dtype) -> None:
        super().__init__()
        self.experts = Experts(hidden_size, mixture, dtype)
        self.gate = Router(hidden_size, mixture, dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.experts(hidden, *self.gate(hidden))


def _random(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    bound = shape[-1] ** -0.5
    return nn.Parameter(nn.init.uniform_(torch.empty(shape, dtype=dtype), -bound, bound))
