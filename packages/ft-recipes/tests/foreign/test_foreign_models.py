"""Models from transformers behind ft's calls, against the same models called directly."""

import dataclasses
import functools
import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import ft_memory
import ft_models
import ft_peft

# Whether the loss is fused, and whether documents share rows.
PATHS = {
    "gpt2": (True, True),
    "gpt_neox": (True, True),
    "phi": (False, True),  # The head has a bias.
    "granite": (False, True),  # Logits are scaled.
    "vaultgemma": (True, True),  # Logits are capped, and attention slides.
    "mixtral": (True, True),
    "glm4_moe": (True, True),  # The router has a stored buffer.
    "bloom": (True, False),  # ALiBi.
    "mamba": (True, False),  # Recurrent.
    "lfm2": (True, False),  # It takes positions, but its convolutions reach across documents.
}
LENGTHS = [9, 30, 1, 27, 4]


def tokens(lengths):
    return torch.randint(256, (2, sum(lengths)), generator=torch.Generator().manual_seed(1))


def our_loss(model, lengths=LENGTHS):
    ids, targets = tokens(lengths)
    return model(ids, lengths, functools.partial(ft_memory.linear_cross_entropy, targets=targets))


def their_loss(model, lengths=LENGTHS):
    ids, targets = tokens(lengths)
    logits = torch.cat([model(document[None], use_cache=False).logits[0] for document in ids.split(lengths)])
    return F.cross_entropy(logits, targets, reduction="sum")


def gradients(model):
    turned = {
        f"{path}.weight" for path, layer in model.named_modules() if getattr(layer, "transposed", False)
    }
    return {n: p.grad.T if n in turned else p.grad for n, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", PATHS)
def test_loss_and_gradients_equal_those_of_each_document_alone(toy, in_transformers, kind):
    ours, theirs = ft_models.load_model(toy(kind)).train(), in_transformers(toy(kind))
    line = ours.check_paths()
    assert ("fused" in line, "packed" in line) == PATHS[kind]
    assert ours.training

    losses = our_loss(ours), their_loss(theirs)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("kind", PATHS)
def test_a_saved_model_has_the_files_that_transformers_wrote(toy, in_transformers, tmp_path, kind):
    ft_models.save_model(ft_models.load_model(toy(kind)), tmp_path, source=toy(kind))

    saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path, toy(kind)))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)
    in_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["gpt2", "granite", "mixtral", "glm4_moe", "bloom", "mamba", "lfm2"])
def test_bf16_weights_compute_in_fp32(toy, in_transformers, kind):
    folder = toy(kind, torch.bfloat16)
    ours = ft_models.build_model(ft_models.read_config(folder))
    ft_memory.compute_in(ours, torch.float32)
    ft_memory.checkpoint_blocks(ours.blocks())
    ft_models.allocate(ours, "cpu")
    ft_models.fill(ours, ft_models.Weights(folder, ours))
    line = ours.check_paths()
    assert ("fused" in line, "packed" in line) == PATHS[kind]

    theirs = in_transformers(folder)
    losses = our_loss(ours), their_loss(theirs)
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    sum(losses).backward()
    found, expected = (
        torch.cat([g.flatten() for g in gradients(model).values()]) for model in (ours, theirs)
    )
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4"])
def test_a_multimodal_model_stays_whole_and_trains_its_decoder(toy, in_transformers, tmp_path, kind):
    ours = ft_models.load_model(toy(kind))
    ft_models.save_model(ours, tmp_path, source=toy(kind))
    theirs = in_transformers(tmp_path)

    losses = our_loss(ours), their_loss(theirs)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    reached = {name: gradient for name, gradient in gradients(theirs).items() if gradient is not None}
    torch.testing.assert_close(gradients(ours), reached, rtol=1e-3, atol=1e-3)
    assert set(ours.adaptable_layers()) <= dict(theirs.named_modules()).keys()


def test_more_tokens_than_positions_take_several_rows(toy, in_transformers):
    lengths = [128, 100, 70, 60, 20, 3]
    ours, theirs = ft_models.load_model(toy("gpt2")), in_transformers(toy("gpt2"))
    torch.testing.assert_close(our_loss(ours, lengths), their_loss(theirs, lengths))


def test_a_model_that_sees_ahead_is_refused(toy):
    with pytest.raises(ft_models.ModelError, match="sees those after it"):
        ft_models.load_model(toy("bert"))


def test_an_adapter_that_would_never_run_is_refused(toy):
    model = ft_models.load_model(toy("mamba"))
    assert {path.rpartition(".")[2] for path in model.adaptable_layers()} == {"in_proj"}
    ft_peft.add_lora(model, targets=["in_proj", "dt_proj"])
    with pytest.raises(ft_models.ModelError, match=r"never calls .*dt_proj"):
        model.check_paths()


def test_old_keys_and_stale_buffers_load(toy, tmp_path):
    folder = shutil.copytree(toy("gpt2"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    old = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    old |= {"h.0.attn.bias": torch.ones(1, 1, 128, 128), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(old | {"lm_head.weight": old["wte.weight"].clone()}, folder / "model.safetensors")
    torch.testing.assert_close(*(ft_models.load_model(f).state_dict() for f in (folder, toy("gpt2"))))

    save_file(old | {"h.0.extra": torch.ones(2)}, folder / "model.safetensors")
    with pytest.raises(ft_models.ModelError, match=r"h\.0\.extra is not part of the model"):
        ft_models.load_model(folder)


def test_a_missing_expert_is_named(toy, tmp_path):
    folder = shutil.copytree(toy("mixtral"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ft_models.ModelError, match=r"do not fit .*layers\.1\."):
        ft_models.load_model(folder)


def test_a_grown_vocabulary_is_loaded_and_saved(toy, in_transformers, tmp_path):
    config = ft_models.read_config(toy("gpt2"))
    weights = ft_models.Weights(toy("gpt2"), ft_models.build_model(config))
    weights.replace("transformer.wte.weight", lambda table: torch.cat([table, table[:2]]))
    model = ft_models.build_model(dataclasses.replace(config, vocab_size=config.vocab_size + 2))
    ft_models.allocate(model, "cpu")
    ft_models.fill(model, weights)
    ft_models.save_model(model, tmp_path, source=toy("gpt2"))
    torch.testing.assert_close(in_transformers(tmp_path).lm_head.weight, weights.embedding)


def test_a_weight_that_two_layers_share_stays_shared():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    ft_models.allocate(model, "cpu")
    assert model[1].weight is model[0].weight
    assert not model[0].weight.is_meta


def changed(folder, tmp_path, **changes):
    settings = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | changes))
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "never run"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "architectures is"),
        ({"n_head": 5}, "cannot build it"),
        ({"n_layer": "two"}, "cannot build it"),
    ],
)
def test_what_is_no_causal_model_is_refused(toy, tmp_path, changes, cause):
    with pytest.raises(ft_models.ModelError, match=cause):
        ft_models.read_config(changed(toy("gpt2"), tmp_path, **changes))


def test_code_and_kernels_that_a_config_names_are_left_alone(toy, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    folder = changed(toy("gpt2"), tmp_path, auto_map=classes, attn_implementation="no-such-attention")
    model = ft_models.build_model(ft_models.read_config(folder))
    assert model.network.config._attn_implementation == "sdpa"


def test_without_transformers_the_extra_is_named(toy, monkeypatch):
    folder = toy("gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ft_models.ModelError, match=r"'gpt2'.*`transformers` extra"):
        ft_models.read_config(folder)
