"""Inputs that backward makes again."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ft_models.decoder.norm import RMSNorm
from ft_models.ops.activation import gated
from ft_models.ops.projection import project


def plain_norm(x, weight):
    return nn.functional.rms_norm(x, weight.shape, weight, 1e-5)


@pytest.mark.parametrize("around", ["nothing", "hooks", "checkpointing"])
def test_an_input_is_not_kept_and_gives_the_same_gradients(around):
    torch.manual_seed(0)
    norm, first, second = RMSNorm(8, 1e-5, torch.float32), [nn.Linear(8, 8), nn.Linear(8, 8)], nn.Linear(8, 3)
    x, addend, storages, hooked = *torch.randn(2, 8, 8, requires_grad=True), [], []
    leaves = [x, addend, norm.weight, *(layer.weight for layer in (*first, second))]

    def ours(x):
        normed, stream = norm.on_stream(x, addend)
        inner = gated(*project(first, normed), "silu")
        storages.extend(weakref.ref(made.untyped_storage()) for made in (normed, inner))
        return torch.cat([*project([second], inner), stream], 1)

    def plain(x):
        gate, up = (layer(plain_norm(x + addend, norm.weight)) for layer in first)
        return torch.cat([second(nn.functional.silu(gate) * up), x + addend], 1)

    if around == "hooks":
        with torch.autograd.graph.saved_tensors_hooks(lambda t: hooked.append(t) or t.detach(), lambda t: t):
            output = ours(x)
        assert any(tensor.shape == (8, 3) for tensor in hooked)  # The second layer's weight reached them.
    else:
        output = checkpoint(ours, x, use_reentrant=False) if around == "checkpointing" else ours(x)

    assert all(storage() is None for storage in storages)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), leaves) for each in (output, plain(x)))
    )


def test_a_norm_whose_weight_is_swapped_for_one_call_is_made_again_with_that_weight():
    class Pair(nn.ModuleList):
        def forward(self, x):
            return project([self[1]], self[0](x))[0]

    pair, x = Pair([RMSNorm(4, 1e-5, torch.float32), nn.Linear(4, 4)]), torch.randn(3, 4, requires_grad=True)
    torch.func.functional_call(pair, {"0.weight": torch.full((4,), 2.0)}, x).sum().backward()

    torch.testing.assert_close(pair[1].weight.grad[0], 2 * pair[0](x).sum(0))


def test_an_input_that_a_hook_changes_in_place_is_kept():
    layer, norm, x = nn.Linear(4, 4), RMSNorm(4, 1e-5, torch.float32), torch.randn(3, 4)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    project([layer], norm(x))[0].sum().backward()

    torch.testing.assert_close(layer.weight.grad[0], 2 * norm(x).sum(0))
