"""Apple's GPUs, with the CPU standing in for one, and torch's own tables saying what one can do."""

from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ft_recipes
from ft_models.ops import banded_attention
from ft_models.ops.attention import UNLIMITED

TABLES = Path(torchgen.__file__).parent / "packaged"


@pytest.fixture
def as_on_mps(monkeypatch):
    """Tensors that are neither a CPU's nor CUDA's, and SDPA in plain operations, as it trains on mps."""
    assert "attention_math_for_mps" not in (TABLES / "autograd/derivatives.yaml").read_text(encoding="utf-8")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.fixture(scope="module")
def runs_on_mps():
    text = (TABLES / "ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}

    def runs(name):
        entry = entries[name]
        backends = ",".join(entry.get("dispatch", ()))
        if "MPS" in backends or "Composite" in backends:
            return True
        return runs(entry["structured_delegate"]) if "structured_delegate" in entry else not backends

    return runs


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten":
            self.names.add(function.name().removeprefix("aten::"))
        self.dtypes |= {each.dtype for each in tree_leaves(result) if isinstance(each, torch.Tensor)}
        return result


def banded(heads, tokens):
    streams = [torch.randn(1, heads, tokens, 2) for _ in range(3)]
    results = banded_attention.forward(streams, UNLIMITED, None, None)
    banded_attention.backward([streams[0], *streams, *results], UNLIMITED, None, None)


@pytest.mark.parametrize("recipe", ["lora-single", "full-single"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_step_uses_only_what_mps_has(base_settings, recipe, dtype, as_on_mps, runs_on_mps, tmp_path):
    settings = [*base_settings, f"dtype={dtype}", f"compute_dtype={dtype}", "clip_grad_norm=1"]
    run = ft_recipes.Run(recipe, ft_recipes.load_config(recipe, None, settings))
    with Operators() as used:
        list(run.rehearse(tmp_path, 2))
        banded(2, 8)  # A step shows it as one operator.

    assert not runs_on_mps("_scaled_dot_product_flash_attention_for_cpu")
    assert {name for name in used.names if not runs_on_mps(name)} == set()
    assert torch.float64 not in used.dtypes


def test_it_trains_as_a_cpu_does(train, request):
    plain = train()
    request.getfixturevalue("as_on_mps")
    train().assert_same_training(plain)


def test_a_step_keeps_no_scores_and_the_plan_has_what_it_takes(
    base_settings, tiny_model, write_rows, real_bytes, request, tmp_path
):
    rows = write_rows(tmp_path / "rows.jsonl", [1500])
    settings = [*base_settings, f"model={tiny_model(num_hidden_layers=4)}", f"dataset.path={rows}"]
    config = ft_recipes.load_config("lora-single", None, settings)
    plan = ft_recipes.plan(
        "lora-single", config.model_copy(update={"device": "mps", "memory_budget": "8GiB"})
    )
    run = ft_recipes.Run("lora-single", config)
    request.getfixturevalue("as_on_mps")
    with real_bytes() as real:
        list(run.rehearse(tmp_path, 1))

    scores_of_one_block = 4 * 1500**2 * 4
    assert real.peak < scores_of_one_block
    assert plan.peak_memory_bytes - plan.breakdown["overhead"] == pytest.approx(real.peak, rel=0.05)


@pytest.mark.parametrize("tokens", [200, 1000, 3000])
def test_the_allowance_for_a_band_covers_it(tokens, as_on_mps, real_bytes, monkeypatch):
    monkeypatch.setattr(banded_attention, "_ACCELERATOR_SCORES", 2**19)
    with real_bytes() as real:
        banded(8, tokens)

    assert real.peak <= banded_attention.working_bytes(8, tokens) < 2 * real.peak
