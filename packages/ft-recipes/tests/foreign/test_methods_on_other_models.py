"""Distillation, QAT and DPO on architectures that differ from Llama where these recipes touch them."""

import json
import math
import shutil

import pytest

from ft_recipes.errors import InputError
from ft_recipes.inference import evaluate, load_eval_config
from ft_recipes.results.result import find_result

pytestmark = pytest.mark.slow
# Soft-capped logits, stacked experts, transposed layers, and a head that cannot be fused.
KINDS = ["gemma2", "qwen3_moe", "gpt2", "granite"]


@pytest.fixture
def model(kind, families, family_model, toy):
    return family_model(kind) if kind in families else toy(kind)


@pytest.fixture(scope="module")
def validation(base_settings):
    return [base_settings[1].replace("dataset.", "dataset_val."), "val_split=row", "report_samples=0"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_has_nothing_to_learn_from_itself(train, model):
    settings = [f"model={model}", "max_steps=1", "report_samples=0"]
    (step,) = train(*settings, f"teacher={model}", recipe="distill-single").steps
    (plain,) = train(*settings).steps

    assert step["kl"] == pytest.approx(0, abs=1e-6)
    assert (step["loss"], step["grad_norm"]) == pytest.approx(
        (plain["loss"] / 2, plain["grad_norm"] / 2), rel=1e-4
    )


@pytest.mark.parametrize("lora", ["lora=null", "lora.rank=2"])
@pytest.mark.parametrize("kind", KINDS)
def test_eval_of_a_qat_run_gives_its_held_out_loss(train, validation, model, lora):
    run = train(f"model={model}", *validation, lora, "qat.scheme=int4_weight", recipe="qat-single")
    result = find_result(run.folder)

    assert result.quantized
    assert evaluate(result, load_eval_config([]))["loss"] == pytest.approx(run.summary["val_loss"], rel=1e-5)


def test_qat_refuses_experts_in_nf4(train, family_model):
    with pytest.raises(InputError, match="experts that are held in NF4"):
        train(f"model={family_model('qwen3_moe')}", "lora.quantize_base=nf4", recipe="qat-single")


@pytest.mark.parametrize("kind", KINDS)
def test_dpo_starts_at_ln_2_and_learns(train, model, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "q", "chosen": "yes", "rejected": "never"}))
    data = [f"dataset.path={tmp_path / 'pairs.jsonl'}", "epochs=2", "report_samples=0"]
    first, second = train(f"model={model}", *data, recipe="dpo-single").steps

    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert second["reward_margin"] > 0


def test_dpo_starts_at_ln_2_with_the_dropout_that_gpt2_is_published_with(train, toy, tmp_path):
    folder = shutil.copytree(toy("gpt2"), tmp_path / "model")
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.1)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | rates))
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "q", "chosen": "yes", "rejected": "never"}))
    data = [f"dataset.path={tmp_path / 'pairs.jsonl'}", "report_samples=0"]
    run = train(f"model={folder}", *data, "lora=null", recipe="dpo-single")

    assert run.column("loss") == pytest.approx([math.log(2)], abs=1e-5)
    assert json.loads((run.folder / "model" / "config.json").read_text()).items() >= rates.items()


@pytest.mark.parametrize("kind", ["mamba", "llama4"])
def test_a_teacher_in_nf4_keeps_the_layers_that_cannot_be(train, model):
    """Their weights are read by another module, or their class computes something else."""
    settings = [f"model={model}", f"teacher={model}", "max_steps=1", "report_samples=0"]
    (step,) = train(*settings, "distill.quantize_teacher=nf4", recipe="distill-single").steps

    assert 0 < step["kl"] < 0.5


def test_a_vision_model_is_distilled_with_its_images(train, toy, image_rows):
    settings = [f"model={toy('smolvlm')}", f"teacher={toy('smolvlm')}", f"dataset.path={image_rows}"]
    run = train(*settings, "shuffle=false", "report_samples=0", recipe="distill-single")

    assert run.column("kl")[0] == pytest.approx(0, abs=1e-6)
    assert run.column("kl")[1] > 1e-4
    with pytest.raises(InputError, match="does not turn images into tokens"):
        train(*settings, "vision.image_size=16", recipe="distill-single")
