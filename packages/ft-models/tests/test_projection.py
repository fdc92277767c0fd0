"""Inputs that backward makes again, and passes padded to the size of a CUDA graph."""

import contextlib
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ft_models.decoder.norm import RMSNorm
from ft_models.graphs.replay import Capacity
from ft_models.ops.projection import project


@pytest.mark.parametrize("hooked", [False, True])
def test_the_input_is_made_again_once_unless_other_hooks_decide(hooked):
    torch.manual_seed(0)
    norm, layers = RMSNorm(8, 1e-5, torch.float32), [nn.Linear(8, 8), nn.Linear(8, 3)]
    x, storages = torch.randn(8, 8, requires_grad=True), []
    leaves = [x, norm.weight, *(layer.weight for layer in layers)]

    def make(source):
        made = norm(source)
        storages.append(weakref.ref(made.untyped_storage()))
        return made

    def gradients(outputs):
        return torch.autograd.grad(torch.cat(outputs, 1).sin().sum(), leaves)

    keeping = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with keeping if hooked else contextlib.nullcontext():
        outputs = project(layers, make, x)

    assert (storages[0]() is not None) == hooked
    torch.testing.assert_close(gradients(outputs), gradients([layer(norm(x)) for layer in layers]))
    assert len(storages) == (1 if hooked else 2)
    assert all(storage() is None for storage in storages)


def test_a_norm_whose_weight_is_swapped_for_one_call_is_not_run_again():
    class Pair(nn.ModuleList):
        def forward(self, x):
            return project([self[1]], self[0], x)[0]

    pair, x = Pair([RMSNorm(4, 1e-5, torch.float32), nn.Linear(4, 4)]), torch.randn(3, 4)
    torch.func.functional_call(pair, {"0.weight": torch.full((4,), 2.0)}, x).sum().backward()

    torch.testing.assert_close(pair[1].weight.grad[0], 2 * pair[0](x).sum(0))


def test_an_input_that_a_hook_changes_in_place_is_kept():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    project([layer], torch.sin, x)[0].sum().backward()

    torch.testing.assert_close(layer.weight.grad[0], 2 * x.sin().sum(0))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 3000), min_size=1, max_size=20), min_size=1, max_size=4))
def test_padding_covers_every_token_with_documents_that_the_kernel_takes(passes):
    capacity = Capacity()
    for lengths in passes:
        if not capacity.holds(lengths):
            capacity = capacity.grown_for(lengths)
        sizes = capacity.offsets(lengths).diff().tolist()

        assert sizes[: len(lengths)] == lengths
        assert (len(sizes), sum(sizes)) == (capacity.slots, capacity.tokens)
        assert 0 <= min(sizes) <= max(sizes) <= capacity.longest
