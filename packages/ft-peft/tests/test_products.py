"""Layers that share their input, and float8."""

import copy

import pytest
import torch
from torch import nn

import ft_peft


def adapted(*, nf4=(), targets="all", **options):
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(64, 32), nn.Linear(64, 16, bias=False), nn.Linear(64, 24)])
    if nf4:
        ft_peft.quantize_nf4(layers, nf4)
    ft_peft.add_lora(layers, rank=4, targets=targets, **options)
    for parameter in layers.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return layers


def results(layers, call):
    torch.manual_seed(1)
    x = torch.randn(21, 64, requires_grad=True)
    output = torch.cat(call(x), 1)
    return output, *torch.autograd.grad(
        output.sin().sum(), [x, *(p for p in layers.parameters() if p.requires_grad)]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"nf4": "all"}, {"nf4": ["1"]}, {"targets": ["0", "2"]}, {"dora": True}, {"dropout": 0.5}],
    ids=str,
)
def test_layers_give_together_what_they_give_alone(options):
    layers = adapted(**options)
    layers[2].weight.requires_grad_("nf4" not in options)

    torch.testing.assert_close(
        results(layers, lambda x: layers[0].forward_together(list(layers), x)),
        results(layers, lambda x: [layer(x) for layer in layers]),
    )


def test_a_gpus_order_of_products_gives_the_cpus_result(monkeypatch):
    layers = adapted()
    on_cpu = results(layers, lambda x: layers[0].forward_together(list(layers), x))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)

    torch.testing.assert_close(results(layers, lambda x: layers[0].forward_together(list(layers), x)), on_cpu)


def test_a_layer_with_a_hook_is_called_by_itself():
    layers = adapted()
    layers[1].register_forward_hook(lambda _, __, output: output * 0)
    assert not layers[0].forward_together(list(layers), torch.randn(3, 64))[1].any()


@pytest.mark.parametrize("dora", [False, True])
def test_float8_is_close_while_training_and_off_otherwise(dora):
    plain = adapted(dora=dora)
    narrow = copy.deepcopy(plain)
    assert ft_peft.use_float8(narrow, emulate=True) == ["2"]
    pairs = (
        results(layers, lambda x, layers=layers: [layer(x) for layer in layers]) for layers in (narrow, plain)
    )
    errors = [
        float((ours - exact).norm().detach() / exact.norm().detach())
        for ours, exact in zip(*pairs, strict=True)
    ]

    assert 1e-3 < max(errors) < 0.12
    x = torch.randn(3, 64)
    torch.testing.assert_close(narrow.eval()[0](x), plain[0](x))


def test_float8_refuses_a_quantised_layer():
    with pytest.raises(ValueError, match="1 is quantised"):
        ft_peft.use_float8(adapted(nf4=["1"]), emulate=True)
