"""Adapters between PEFT and the models that transformers builds, some of which it has two classes for."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from ft_recipes.results.export import export_hf
from ft_recipes.results.loading import load_result
from ft_recipes.results.result import find_result

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(5, 200, 17)


def assert_ft_gives(expected, adapter):
    found = load_result(find_result(adapter), torch.device("cpu"))(IDS)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4"])
def test_peft_gives_the_trained_logits_or_an_error(train, toy, in_transformers, kind):
    adapter = train(f"model={toy(kind)}", "max_steps=1").folder / "adapter"
    before = in_transformers(toy(kind))(IDS[None]).logits[0]
    after = peft.PeftModel.from_pretrained(in_transformers(toy(kind)), adapter)(IDS[None]).logits[0]

    assert (after - before).abs().max() > 0.01
    assert_ft_gives(after, adapter)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_5", {"target_modules": ["q_proj", "lm_head"], "alpha_pattern": {r"^model\.layers.*": 20}}),
        ("llama4", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "modules_to_save": ["attn.c_proj"], "use_dora": True}),
        ("phi", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_ft_reads_what_peft_trained_on_the_causal_class(toy, in_transformers, tmp_path, kind, settings):
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(toy(kind)), peft.LoraConfig(**settings))
    for parameter in theirs.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "adapter")
    expected = theirs.eval()(IDS[None]).logits[0]

    assert_ft_gives(expected, tmp_path / "adapter")
    export_hf(find_result(tmp_path / "adapter"), tmp_path / "hf")
    found = in_transformers(tmp_path / "hf")(IDS[None]).logits[0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
