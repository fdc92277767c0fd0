"""Other people's files, with a real tokenizer."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from ft_models.text import load_tokenizer
from ft_recipes.errors import InputError

ROWS = {
    "alpaca.json": 999,
    "c4.jsonl": 300,
    "dolly.jsonl": 1000,
    "e2e.csv": 4672,
    "gsm8k.jsonl": 1319,
    "openai-chat.jsonl": 5,
    "preferences.json": 300,
    "sharegpt.json": 500,
}


@pytest.fixture(scope="module")
def smollm_tokenizer(smollm):
    return load_tokenizer(smollm)


@pytest.mark.parametrize("name", ROWS)
def test_every_row_is_usable(name, shared_data, smollm_tokenizer, load):
    column_map = {"input": "mr", "output": "ref"} if name == "e2e.csv" else None
    dataset = load(shared_data / name, tokenizer=smollm_tokenizer, column_map=column_map, max_seq_len=16384)
    assert (len(dataset), dataset.truncated) == (ROWS[name], 0)
    for (example,) in dataset:
        assert example.labels[0] == -100
        assert example.labels[example.labels >= 0][-1] in smollm_tokenizer.stop_ids


def test_alpaca_equals_prompt_and_completion_in_transformers(shared_data, smollm, smollm_tokenizer, load):
    reference = PreTrainedTokenizerFast.from_pretrained(smollm)
    dataset = load(shared_data / "alpaca.json", tokenizer=smollm_tokenizer, max_seq_len=16384)
    rows = json.loads((shared_data / "alpaca.json").read_bytes())
    for row, (example,) in zip(rows[:200], dataset, strict=False):
        user = {
            "role": "user",
            "content": row["instruction"] + (f"\n\n{row['input']}" if row["input"] else ""),
        }
        ids = reference.apply_chat_template([user, {"role": "assistant", "content": row["output"]}])[
            "input_ids"
        ]
        prompt = len(reference.apply_chat_template([user], add_generation_prompt=True)["input_ids"])
        assert example.ids.tolist() == ids
        assert example.labels.tolist() == [-100] * prompt + ids[prompt:-1] + [-100]


def test_tool_calls_need_a_template_with_tools(
    shared_data, smollm, smollm_tokenizer, with_template, tool_template, load
):
    path = shared_data / "sharegpt-tools.json"
    with pytest.raises(InputError, match="leaves out the tool definitions"):
        load(path, tokenizer=smollm_tokenizer)

    dataset = load(path, tokenizer=with_template(tool_template, smollm), max_seq_len=16384)

    for row, (example,) in zip(json.loads(path.read_bytes()), dataset, strict=True):
        trained = smollm_tokenizer.decode(example.labels[example.labels >= 0].tolist())
        speakers = [turn["from"] for turn in row["conversations"]]
        assert trained.count("<tool_call>") == speakers.count("function_call")
        assert trained.count("<|im_end|>") == speakers.count("function_call") + speakers.count("gpt")
        assert "<tool_response>" not in trained
        assert "<|im_start|>" not in trained
