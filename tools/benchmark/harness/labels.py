"""Gives the peers the ids and labels that ft trains on, without using ft."""

from pathlib import Path
from typing import Any, TypedDict

from tools.benchmark.harness.rows import read_jsonl

NO_TARGET = -100


class Labelled(TypedDict):
    input_ids: list[int]
    labels: list[int]


def load_tokenizer(model: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer replaces SmolLM2's pre-tokenizer with GPT-2's, so it gives other ids than tokenizer.json.
    return PreTrainedTokenizerFast.from_pretrained(model)


def label_rows(path: Path, tokenizer: Any) -> list[Labelled]:
    """Each line has `text`, or `input` and `output`."""
    return [
        label_text(row["text"], tokenizer) if "text" in row else _label_answer(row, tokenizer)
        for row in read_jsonl(path)
    ]


def count_targets(row: Labelled) -> int:
    return sum(label != NO_TARGET for label in row["labels"])


def label_text(text: str, tokenizer: Any) -> Labelled:
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    return {"input_ids": ids, "labels": [NO_TARGET, *ids[1:]]}


def _label_answer(row: dict[str, str], tokenizer: Any) -> Labelled:
    """Labels the answer and the token that ends it. Left to itself, TRL also trains on the separator."""
    turns = [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["output"]}]
    ids = tokenizer.apply_chat_template(turns, return_dict=False)
    start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
    end = ids.index(tokenizer.eos_token_id, start) + 1
    labels = [token if start <= index < end else NO_TARGET for index, token in enumerate(ids)]
    return {"input_ids": ids, "labels": labels}
