"""Activations that wait for backward in 16 bits."""

import weakref

import pytest
import torch
from torch import nn

import ft_memory


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer, self.storages = nn.Linear(64, 256), nn.Linear(128, 64), []

    def forward(self, x):
        gate, up = self.inner(x).chunk(2, -1)
        self.storages.append(weakref.ref(gate.untyped_storage()))
        return x + self.outer(gate.sin() * up)


def results(blocks):
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(1))
    output = blocks(x)
    kept = [block.storages[-1]() is not None for block in blocks]
    return (
        output,
        torch.cat([g.flatten() for g in torch.autograd.grad(output.sum(), [*blocks.parameters()])]),
        kept,
    )


@pytest.mark.parametrize("checkpointed", [False, True])
def test_forward_is_exact_and_gradients_are_close_unless_checkpointing_keeps_them_exact(checkpointed):
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(), Block())
    output, gradient, kept = results(blocks)
    ft_memory.save_in_16_bits(blocks)
    ft_memory.checkpoint_blocks(blocks if checkpointed else [])
    ours = results(blocks)
    error = float((ours[1] - gradient).norm() / gradient.norm())

    assert torch.equal(ours[0], output) and (kept, ours[2]) == ([True, True], [False, False])
    assert error == 0 if checkpointed else 0 < error < 1e-4
