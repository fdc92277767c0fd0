import copy

import pytest
import torch

import ft_peft

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@DTYPES
@pytest.mark.parametrize("value", [1.0001, -1.0001, 0.99995, 3e-8, -7e-6])
def test_a_value_becomes_a_neighbour_and_is_right_on_average(dtype, value):
    exact = torch.full((600, 1000), value)
    rounded = ft_peft.round_stochastically(exact, dtype, "a")
    low, high = rounded.unique()

    assert low.float() < exact[0, 0] < high.float()
    assert torch.nextafter(low, high) == high
    assert abs(rounded.double().mean() - exact[0, 0]) < 0.003 * (high.double() - low.double())


@DTYPES
def test_what_the_dtype_holds_stays_exact(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    beside_others = torch.cat([every.float(), torch.tensor([1.0001])])
    rounded = ft_peft.round_stochastically(beside_others, dtype, "a")[:-1]

    assert torch.equal(rounded.isnan(), every.isnan())
    assert torch.equal(rounded[~every.isnan()].view(torch.int16), every[~every.isnan()].view(torch.int16))


def test_the_seed_alone_decides_the_draws():
    exact = torch.randn(40, 50).T
    kept, state = exact.clone(), torch.get_rng_state()
    first, again, other = (ft_peft.round_stochastically(exact, torch.bfloat16, seed) for seed in "aab")

    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    torch.testing.assert_close(first.float(), kept, rtol=2**-7, atol=0)
    assert torch.equal(exact, kept)
    assert torch.equal(torch.get_rng_state(), state)


def test_merging_keeps_changes_that_are_far_below_a_step(hf_llama):
    model = hf_llama().bfloat16()
    base = {name: p.detach().float() for name, p in model.named_parameters()}
    ft_peft.add_lora(model)
    ft_peft.train_rows(model, range(264))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "token_adapter" in name:
            parameter.data += 5e-5 * torch.randn_like(parameter)
    exact = copy.deepcopy(model).float()
    for each in (model, exact):
        ft_peft.merge_lora(each)

    for name in ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"):
        due, made = (each.get_parameter(name).float() - base[name] for each in (exact, model))
        assert (due * made).sum() / due.square().sum() == pytest.approx(1, abs=0.1)
