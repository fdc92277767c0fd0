"""`ft plan` for a card that is given by name."""

import json

import pytest
from click.testing import CliRunner

from ft_cli.main import main
from ft_models.ops import attention, flash_attention
from ft_recipes.machine.cards import CARDS, find_card


@pytest.fixture
def plan(tiny_model):
    def invoke(*keys):
        arguments = "plan", "lora-single", f"model={tiny_model('bfloat16')}", "max_seq_len=256"
        return CliRunner().invoke(main, [*arguments, *keys])

    return invoke


@pytest.fixture
def kernels(monkeypatch):
    """Those that the traces run."""
    used = set()
    for name, module, function in (
        ("flash", flash_attention, "attend_flash"),
        ("sdpa", attention, "attend_anywhere"),
    ):

        def noting(*args, name=name, real=getattr(module, function)):  # noqa: B008
            used.add(name)
            return real(*args)

        monkeypatch.setattr(module, function, noting)
    return used


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("t4", "T4"),
        ("Tesla T4", "T4"),
        ("NVIDIA GeForce RTX 4090", "4090"),
        ("rtx4090", "4090"),
        ("A100", "A100-40GB"),
        ("a100_80g", "A100-80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("A100 SXM 40 GB", "A100-40GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("A10G", "A10G"),
        *((card.name, card.name) for card in CARDS),
        *((name, None) for name in ("A100-20GB", "A1000", "L40", "H100 NVL", "4090 Laptop", "cuda", "")),
    ],
)
def test_names_are_forgiving_but_never_mean_another_card(name, card):
    assert getattr(find_card(name), "name", None) == card


@pytest.mark.parametrize(
    ("keys", "gibibytes", "compute_dtype", "kernel"),
    [
        (["device=T4"], 14.55, "fp16", "sdpa"),
        (["device=4090"], 23.28, "bf16", "flash"),
        (["device=H100", "compute_dtype=fp32", "memory_budget=9GiB", "--no-longest-row"], 9, "fp32", "sdpa"),
    ],
)
def test_the_card_gives_the_memory_the_dtype_and_the_kernel(
    plan, kernels, keys, gibibytes, compute_dtype, kernel
):
    result = json.loads(plan(*keys, "--json").stdout)
    assumed = result["assumed"]

    assert result["budget_bytes"] / 2**30 == pytest.approx(gibibytes, abs=0.01)
    assert (result["device"], f"device={assumed['card']}") == ("cuda", keys[0])
    assert (assumed["dtype"], assumed["compute_dtype"]) == ("bf16", compute_dtype)
    assert assumed["attention"] == list(kernels) == [kernel]


def test_the_text_says_what_was_assumed(plan):
    text = " ".join(plan("device=t4").stdout.split())

    assert text.startswith("Predicted peak on T4")
    assert "compute capability 7.5, where a process can use 14.55 GiB of the 16 GB" in text
    assert "fp16 compute and torch's SDPA" in text


def test_a_window_without_flash_attention_takes_memory_for_its_bands(plan, family_model):
    keys = f"model={family_model('mistral')}", "dtype=bf16", "compute_dtype=fp16", "--json"
    old, new = (json.loads(plan(*keys, f"device={card}").stdout) for card in ("T4", "L4"))

    assert (old["assumed"]["attention"], new["assumed"]["attention"]) == (["banded"], ["flash"])
    assert old["breakdown"]["overhead"] > new["breakdown"]["overhead"] + 2**18


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["device=T5"], "The cards are T4, V100-16GB"),
        (["device=T4", "compute_dtype=bf16"], "this T4 has no bf16"),
        (["device=T4", "compile=true"], "compile=true cannot take effect"),
        (["device=A100", "float8=true"], "multiplies float8"),
    ],
)
def test_a_plan_refuses_what_the_card_cannot_do(plan, keys, words):
    refused = plan(*keys)
    assert (refused.exit_code, words in " ".join(refused.stderr.split())) == (2, True)


def test_a_run_takes_no_card(base_settings):
    refused = CliRunner().invoke(main, ["run", "lora-single", *base_settings, "device=4090"])
    assert (refused.exit_code, "only `ft plan` takes" in " ".join(refused.stderr.split())) == (2, True)
