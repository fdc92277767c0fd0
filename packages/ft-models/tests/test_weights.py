import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ft_models


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def test_sharded_files_load_as_a_single_one_does(hf_llama, tiny_model, tmp_path):
    hf_llama().save_pretrained(tmp_path, max_shard_size="100KB")

    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    torch.testing.assert_close(*(ft_models.load_model(f).state_dict() for f in (tmp_path, tiny_model())))


def test_a_stored_copy_of_a_tied_head_must_match_the_embedding(folder):
    tensors = load_file(folder / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": embedding.clone()}, folder / "model.safetensors")
    assert "lm_head.weight" not in ft_models.load_model(folder).state_dict()

    save_file(tensors | {"lm_head.weight": embedding + 1}, folder / "model.safetensors")
    with pytest.raises(ft_models.ModelError, match="Set tie_word_embeddings to false"):
        ft_models.load_model(folder)


def test_a_file_cut_short_is_named(folder):
    os.truncate(folder / "model.safetensors", 20000)
    with pytest.raises(ft_models.ModelError, match=r"model\.safetensors cannot be read"):
        ft_models.load_model(folder)


def test_pickled_weights_are_not_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ft_models.ModelError, match="never opened"):
        ft_models.load_model(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"x": "../other.safetensors"}})
    )
    with pytest.raises(ft_models.ModelError, match="same folder"):
        ft_models.load_model(folder)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda items: items[1:], "No weights were given for"),
        (lambda items: items + items[:1], "given twice"),
        (lambda items: [(name, tensor[:1]) for name, tensor in items], "should be"),
    ],
)
def test_each_parameter_must_be_filled_exactly_once(folder, spoil, cause):
    model = ft_models.load_model(folder)
    with pytest.raises(ft_models.ModelError, match=cause):
        ft_models.fill(model, spoil(list(ft_models.Weights(folder, model))))


@pytest.mark.parametrize(("tied", "shard_bytes"), [(True, 10**9), (False, 50_000)])
def test_a_saved_model_loads_in_transformers_and_describes_itself_truly(
    tiny_model, tmp_path, tied, shard_bytes
):
    source = tiny_model(tie_word_embeddings=tied)
    model = ft_models.load_model(source, dtype=torch.bfloat16)
    ft_models.save_model(model, tmp_path, source=source, stop_ids=[7], shard_bytes=shard_bytes)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(
        dict(loaded.named_parameters()), dict(model.named_parameters()), atol=0, rtol=0
    )
    assert loaded.config.tie_word_embeddings == tied
    assert loaded.generation_config.eos_token_id == [258, 7]
    assert (tmp_path / "model.safetensors").exists() == tied
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ft_models.ModelError, match="does not exist"):
        ft_models.model_folder(tmp_path / "absent")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_in_place_of_a_json_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    with pytest.raises(ft_models.ModelError, match=r"config\.json .*not a regular file"):
        ft_models.read_config(tmp_path)
