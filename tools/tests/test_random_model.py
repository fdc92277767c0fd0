import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tools.benchmark.harness import random_model
from tools.benchmark.harness.random_model import INDEX, write_random_model
from tools.benchmark.harness.rows import write_text_rows

CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "torch_dtype": "float16",
}


@pytest.fixture(autouse=True)
def _pool_smaller_than_a_tensor(monkeypatch):
    monkeypatch.setattr(random_model, "POOL_VALUES", 10_000)


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_loads_every_weight(tmp_path, tied):
    write_random_model({**CONFIG, "tie_word_embeddings": tied}, tmp_path, shard_bytes=30_000)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    weight_map = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    assert not any(report.values())
    assert len(set(weight_map.values())) > 1
    assert ("lm_head.weight" in weight_map) != tied
    assert model.dtype == torch.bfloat16

    first, second = (block.mlp.up_proj.weight.float() for block in model.model.layers)
    assert not torch.equal(first, second)
    assert first.std().item() == pytest.approx(0.02, rel=0.1)
    assert (model.model.norm.weight == 1).all()
    ids = torch.arange(64)[None]
    assert model(ids, labels=ids).loss.item() == pytest.approx(math.log(300), abs=0.2)


def test_rows_have_the_asked_length_once_eos_is_added(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_random_model(CONFIG, tmp_path))
    lines = write_text_rows(tmp_path / "rows.jsonl", [512, 33]).read_text().splitlines()
    rows = [tokenizer(json.loads(line)["text"] + tokenizer.eos_token).input_ids for line in lines]
    config = json.loads((tmp_path / "config.json").read_text())
    assert [len(ids) for ids in rows] == [512, 33]
    assert (rows[0][0], rows[0][-1]) == (config["bos_token_id"], config["eos_token_id"])


def test_only_a_whole_folder_of_the_same_model_is_reused(tmp_path):
    (shard,) = write_random_model(CONFIG, tmp_path).glob("*.safetensors")

    def rewrites(config):
        shard.write_bytes(b"")
        write_random_model(config, tmp_path)
        return shard.stat().st_size > 0

    assert not rewrites(CONFIG)
    (tmp_path / INDEX).unlink()
    assert rewrites(CONFIG)
    assert rewrites({**CONFIG, "num_hidden_layers": 1})
