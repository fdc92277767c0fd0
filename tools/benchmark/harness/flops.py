"""The arithmetic that training a Llama on some rows nominally takes, whoever does it and however."""

from collections.abc import Iterable, Mapping
from typing import Any

from tools.benchmark.harness.labels import Labelled, count_targets


def training_flops(config: Mapping[str, Any], rows: Iterable[Labelled], lora_rank: int | None) -> int:
    """Matmul FLOPs of forward and backward, from config.json. Without `lora_rank`, all weights train.

    A multiply-add is two FLOPs. Each product is counted once for forward, once for the gradient of its input,
    and once more if its other operand needs a gradient too:

    - the seven projections of every block, first and last included, at every real token: twice if frozen,
      three times if they train;
    - both LoRA matrices of each projection, at every real token, three times;
    - attention's scores and weighted values, for each token with itself and those before it, three times;
    - the head, at target positions only: twice if frozen, three times if it trains.

    Padding, recomputation, masked scores, elementwise work and the optimizer count for nothing. Work that a
    candidate finds a way to skip is still counted, so its share of the matmul rate is not bounded by 100%.
    """
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_width = config.get("head_dim") or width // heads
    queries, keys = heads * head_width, config["num_key_value_heads"] * head_width
    projections = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
    weight_passes = 2 if lora_rank else 3
    per_token = sum(weight_passes * a * b + 3 * (lora_rank or 0) * (a + b) for a, b in projections)

    multiply_adds = 0
    for row in rows:
        tokens = len(row["input_ids"])
        attention = 3 * 2 * queries * (tokens * (tokens + 1) // 2)
        multiply_adds += config["num_hidden_layers"] * (tokens * per_token + attention)
        multiply_adds += weight_passes * count_targets(row) * width * config["vocab_size"]
    return 2 * multiply_adds
