"""One contract for LoRA, DoRA and their NF4 forms, on a transformers model."""

import copy
import json

import peft
import pytest
import torch
from torch import nn

import ft_peft
from ft_peft import kernels

IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
VARIANTS = pytest.mark.parametrize(
    ("dora", "nf4"), [(False, False), (True, False), (False, True), (True, True)]
)


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss


def disturb(model):
    """B starts at zero, which would hide every mistake in A's path."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    return model


def base_and_adapted(hf_llama, dora, nf4, **options):
    """The dense model that the adapter sees, and the adapted one."""
    model = hf_llama(attention_bias=True)
    if nf4:
        ft_peft.quantize_nf4(model)
    base = copy.deepcopy(model)
    if nf4:
        ft_peft.merge_lora(base)
    ft_peft.add_lora(model, rank=4, alpha=12, dora=dora, **options)
    return base, model


@VARIANTS
def test_a_new_adapter_changes_nothing_and_only_it_trains(hf_llama, dora, nf4):
    base, model = base_and_adapted(hf_llama, dora, nf4)

    torch.testing.assert_close(loss_of(model), loss_of(base))
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    assert len(trainable) == 2 * 7 * (3 if dora else 2)
    assert all(".lora_" in name for name in trainable)
    assert base.state_dict().keys() <= model.state_dict().keys()


@VARIANTS
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_loss_and_gradients_equal_peft_on_the_saved_adapter(
    hf_llama, tmp_path, monkeypatch, dora, nf4, dropout
):
    monkeypatch.setattr(kernels, "_CPU_TILE_ELEMENTS", 1500)
    base, model = base_and_adapted(hf_llama, dora, nf4, dropout=dropout)
    ft_peft.save_adapter(disturb(model), tmp_path, base_model="base")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).train()

    losses = []
    for each in (model, theirs):
        torch.manual_seed(2)
        losses.append(loss_of(each))
        losses[-1].backward()

    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        {name: p.grad for name, p in model.named_parameters() if p.requires_grad},
        {
            n.replace(".default", ""): p.grad
            for n, p in theirs.base_model.model.named_parameters()
            if p.requires_grad
        },
    )


@VARIANTS
def test_merging_keeps_the_logits_and_says_which_base_it_used(hf_llama, dora, nf4):
    base, model = base_and_adapted(hf_llama, dora, nf4)
    before = disturb(model)(IDS).logits

    assert ft_peft.merge_lora(model) == ("decoded nf4" if nf4 else "original")
    torch.testing.assert_close(model(IDS).logits, before, atol=1e-4, rtol=1e-4)
    assert model.state_dict().keys() == base.state_dict().keys()
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear


def test_qlora_can_merge_onto_the_original_weights(hf_llama):
    original = hf_llama(attention_bias=True).state_dict()
    model, unquantised = (disturb(base_and_adapted(hf_llama, False, nf4)[1]) for nf4 in (True, False))
    ft_peft.merge_lora(unquantised)

    assert ft_peft.merge_lora(model, original=original.__getitem__) == "original"
    torch.testing.assert_close(model.state_dict(), unquantised.state_dict())


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_written_by_peft_loads(hf_llama, tmp_path, dora):
    settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "down_proj"], use_dora=dora)
    theirs = disturb(peft.get_peft_model(hf_llama(), settings))
    theirs.save_pretrained(tmp_path)
    model = hf_llama()
    ft_peft.load_adapter(model, tmp_path)

    torch.testing.assert_close(loss_of(model), loss_of(theirs))


def test_an_adapter_that_does_not_fit_is_refused_before_the_model_changes(hf_llama, tmp_path):
    model = hf_llama()
    ft_peft.add_lora(model)
    ft_peft.save_adapter(model, tmp_path, base_model="owner/base")
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == "owner/base"

    for other, cause in ((hf_llama(num_hidden_layers=1), "layers.1"), (hf_llama(intermediate_size=96), "96")):
        with pytest.raises(ValueError, match=cause):
            ft_peft.load_adapter(other, tmp_path)
        assert all(p.requires_grad for p in other.parameters())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"use_qalora": True}))
    with pytest.raises(ValueError, match="use_qalora"):
        ft_peft.load_adapter(hf_llama(), tmp_path)


def test_an_adapter_on_one_block_is_saved_with_its_whole_path(hf_llama, tmp_path):
    model = hf_llama()
    ft_peft.add_lora(model, targets=["layers.1.mlp.up_proj"])
    ft_peft.save_adapter(disturb(model), tmp_path, base_model="base")

    torch.testing.assert_close(loss_of(peft.PeftModel.from_pretrained(hf_llama(), tmp_path)), loss_of(model))


@pytest.mark.parametrize(
    ("targets", "cause"),
    [(["q_proj", "w_proj"], "'w_proj'"), (["lm_head"], "shares its weight"), ([], "at least one")],
)
def test_wrong_targets_are_refused(hf_llama, targets, cause):
    with pytest.raises(ValueError, match=cause):
        ft_peft.add_lora(hf_llama(), targets=targets)


def test_a_layer_whose_parent_reads_its_weight_is_refused():
    with pytest.raises(ValueError, match="not a plain"):
        ft_peft.add_lora(nn.MultiheadAttention(8, 2))


def test_the_fused_backward_equals_plain_autograd_and_hooks_still_fire():
    model, calls = nn.Sequential(nn.Linear(6, 5)), []
    layer = model[0]
    layer.register_forward_hook(lambda *_: calls.append(1))
    ft_peft.add_lora(model, rank=2, alpha=6, targets=["0"])
    disturb(model.requires_grad_())
    x = torch.randn(3, 4, 6, requires_grad=True)

    plain = x @ (layer.weight + 3 * layer.lora_B.weight @ layer.lora_A.weight).T + layer.bias
    gradients = [torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]) for y in (model(x), plain)]

    torch.testing.assert_close(*gradients)
    assert calls == [1]


@pytest.mark.parametrize("nf4", [False, True])
def test_no_decoded_weight_is_saved_for_backward(nf4):
    model, saved = nn.Sequential(nn.Linear(128, 256, dtype=torch.bfloat16)), []
    if nf4:
        ft_peft.quantize_nf4(model)
    ft_peft.add_lora(model, dora=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        assert model(torch.randn(3, 128, requires_grad=True)).dtype == torch.float32

    assert max(t.numel() for t in saved if t.dtype == torch.float32) < 128 * 256


def test_adapters_work_under_autocast(hf_llama):
    _, model = base_and_adapted(hf_llama, dora=True, nf4=False)
    expected = loss_of(disturb(model))
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()

    torch.testing.assert_close(loss, expected, atol=0.05, rtol=0)
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in model.parameters() if p.requires_grad)
