"""The keys and values of a text's tokens so far, so that generating one more costs one token's work."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


class Cache:
    """Room for `capacity` tokens of one text. It takes the whole prompt first, and then a token at a time."""

    def __init__(self, capacity: int, windows: Sequence[int | None]) -> None:
        """`windows` has each layer's sliding window, or None for a layer that sees the whole text."""
        self.capacity, self.length = capacity, 0
        self.layers = [LayerCache(min(capacity, window or capacity)) for window in windows]

    def advance(self, tokens: int) -> int:
        """Count these tokens in, and return the position of the first."""
        if (self.length and tokens > 1) or self.length + tokens > self.capacity:
            raise ValueError(
                f"A cache of {self.capacity} tokens that holds {self.length} cannot take {tokens} at once."
            )
        self.length += tokens
        return self.length - tokens


class LayerCache:
    """A ring buffer: a new token overwrites the one that has left the window. Attention ignores their order."""

    def __init__(self, slots: int) -> None:
        self.slots, self.length = slots, 0

    def start(self, key: Tensor, value: Tensor) -> None:
        """Allocate the buffers, and keep the last of the prompt's keys and values, (tokens, heads, head_dim) each."""
        self.length, heads, head_dim = key.shape
        self.keys, self.values = key.new_empty(2, 1, heads, self.slots, head_dim)
        kept = min(self.length, self.slots)
        places = torch.arange(self.length - kept, self.length, device=key.device) % self.slots
        for ring, stream in ((self.keys, key), (self.values, value)):
            ring[0].index_copy_(1, places, stream[-kept:].transpose(0, 1))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, softcap: float | None
    ) -> Tensor:
        """Add one token, and return its attention over all cached tokens."""
        place = self.length % self.slots
        self.keys.select(2, place).copy_(key)
        self.values.select(2, place).copy_(value)
        self.length += 1
        held = min(self.length, self.slots)
        keys, values = self.keys.narrow(2, 0, held), self.values.narrow(2, 0, held)
        # Query heads that share a key head are treated as that head's queries, so the keys need no repeating.
        queries = query.view(1, key.shape[1], -1, key.shape[2])
        if softcap is None:
            return F.scaled_dot_product_attention(queries, keys, values, scale=scale).reshape(query.shape)
        scores = (
            (queries @ keys.mT).float().mul_((scale or key.shape[2] ** -0.5) / softcap).tanh_().mul_(softcap)
        )
        return (scores.softmax(-1).to(values.dtype) @ values).view(query.shape)
