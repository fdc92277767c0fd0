import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ft_peft
from ft_peft import int4, kernels, quantized_files

SCHEMES = ["int8_int4", "int4_weight"]
ADAPTERS = {
    "full": None,
    "lora": {},
    "some-layers": {"targets": ["0"]},
    "dora": {"dora": True},
    "qlora": {"nf4": True},
}


def network(inner=96, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, inner), nn.LayerNorm(inner), nn.Linear(inner, 24, bias=False)).to(
        dtype
    )


def adapt(model, nf4=False, **options):
    if nf4:
        ft_peft.quantize_nf4(model)
    ft_peft.add_lora(model, **options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.03 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_training_computes_what_torchao_converts_to(scheme):
    from torchao import quantization as ao

    ours, theirs, x = network(), network(), torch.randn(3, 5, 64)
    ft_peft.prepare_qat(ours, scheme=scheme)
    assert not torch.allclose(ours(x), theirs(x), atol=1e-2)

    groups, mapping = ao.PerGroup(32), ao.MappingType.SYMMETRIC_NO_CLIPPING_ERR
    if scheme == "int4_weight":
        config = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=groups, mapping_type=mapping)
    else:
        config = ao.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=torch.int4, weight_granularity=groups, weight_mapping_type=mapping
        )
    ao.quantize_(theirs, config)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_rounding_error_in_the_weights_moves_hardly_any_to_another_value():
    weight = network()[0].weight.detach()
    moved = int4.rounded(weight, 32) - int4.rounded(weight * (1 + 2e-7), 32)
    assert (moved.abs() > 1e-5).sum() <= 1


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["full", "lora", "dora"])
def test_gradients_pass_straight_through_the_rounding(scheme, kind, monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_TILE_ELEMENTS", 64 * 40)
    model = network()[:1] if kind == "full" else adapt(network()[:1], dora=kind == "dora")
    ft_peft.prepare_qat(model, scheme=scheme)
    layer, x = model[0], torch.randn(7, 64, requires_grad=True)

    weight = layer.weight
    if kind != "full":
        weight = weight.addmm(layer.lora_B.weight * 2, layer.lora_A.weight)
    gain = layer.lora_magnitude_vector.weight / weight.detach().norm(dim=1) if kind == "dora" else 1
    weight = weight + (int4.rounded(weight.detach(), 32) - weight).detach()
    inputs = x if scheme == "int4_weight" else x + (int4.rounded_activations(x.detach()) - x).detach()
    plain = F.linear(inputs, weight) * gain + layer.bias

    leaves, grad = [x, *(p for p in model.parameters() if p.requires_grad)], torch.randn(7, 96)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, leaves, grad)) for y in (model(x), plain)))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize(("inner", "dtype"), [(96, torch.float32), (75, torch.bfloat16)])
def test_the_saved_model_computes_what_was_trained(scheme, kind, inner, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(quantized_files, "_FILE_BYTES", 3000)
    model, x = network(inner, dtype), torch.randn(9, 64)
    if ADAPTERS[kind] is not None:
        adapt(model, **ADAPTERS[kind])
    names = list(model.state_dict())
    assert ft_peft.prepare_qat(model, scheme=scheme) == (["2"] if inner == 75 else [])
    assert list(model.state_dict()) == names
    ft_peft.save_quantized(model, tmp_path)

    loaded = network(inner).to("meta")
    ft_peft.load_quantized(loaded, tmp_path)
    model[1].float()
    torch.testing.assert_close(loaded(x), model(x))
    assert (loaded[0].weight.dtype, loaded[0].weight.shape) == (torch.uint8, (inner, 32))
    if scheme == "int4_weight":
        decoded = network(inner)
        decoded.load_state_dict(dict(ft_peft.dequantized_weights(tmp_path)))
        torch.testing.assert_close(decoded(x), model(x))


def test_a_short_last_group_has_a_scale_of_its_own():
    weight = torch.randn(4, 40)
    weight[:, 32:] *= 1e-3
    apart = torch.cat([int4.rounded(weight[:, :32].clone(), 32), int4.rounded(weight[:, 32:].clone(), 8)], 1)
    assert torch.equal(int4.rounded(weight, 32), apart)


def test_rounding_can_be_switched_off():
    model, x = adapt(network()), torch.randn(9, 64)
    plain = model(x)
    ft_peft.prepare_qat(model)
    rounded = model(x)
    assert not torch.equal(rounded, plain)
    for enabled, expected in ((False, plain), (True, rounded)):
        ft_peft.set_fake_quantization(model, enabled)
        assert torch.equal(model(x), expected)


def test_dropout_changes_a_rounded_layer_as_it_changes_a_plain_one():
    plain, x = adapt(network()[:1], dropout=0.5), torch.randn(9, 64)
    rounded = copy.deepcopy(plain)
    ft_peft.prepare_qat(rounded)

    def noise(model):
        torch.manual_seed(1)
        return model.train()(x) - model.eval()(x)

    assert noise(plain).abs().max() > 0.01
    torch.testing.assert_close(noise(rounded), noise(plain))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"files": ["../elsewhere.safetensors"]}, "does not describe"),
        ({"files": ["gone.safetensors"]}, "cannot be read"),
        ({"files": []}, "has no values for"),
        ({"group_size": 16}, "does not fit"),
        ({"scheme": ["int4_weight"]}, "does not describe"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(change, message, tmp_path):
    model = network()
    ft_peft.prepare_qat(model)
    ft_peft.save_quantized(model, tmp_path)
    manifest = tmp_path / "ft_quantized.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        ft_peft.load_quantized(network(), tmp_path)


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_off_gives_the_base_and_leaves_a_pending_backward_alone(dora):
    base, model, x = network(), adapt(network(), dora=dora), torch.randn(9, 64)
    trained = [p for p in model.parameters() if p.requires_grad]
    expected = torch.autograd.grad(model(x).square().sum(), trained)

    pending = checkpoint(model, x, use_reentrant=False).square().sum()
    with pytest.raises(KeyError), ft_peft.adapters_off(model):
        with ft_peft.adapters_off(model):
            assert not model(x).requires_grad
        torch.testing.assert_close(model(x), base(x))
        raise KeyError
    torch.testing.assert_close(torch.autograd.grad(pending, trained), expected)


@pytest.mark.slow
def test_switching_compiles_a_fixed_number_of_graphs():
    model, x, graphs = adapt(network(), dora=True), torch.randn(9, 64), []
    ft_peft.prepare_qat(model)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for enabled in (False, True) * 3:
        ft_peft.set_fake_quantization(model, enabled)
        with ft_peft.adapters_off(model):
            torch.testing.assert_close(compiled(x), model(x))
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 4
