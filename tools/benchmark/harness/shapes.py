"""Model shapes for benchmarks on random weights."""

from typing import Any


def llama(
    *, width: int, inner: int, blocks: int, heads: int, key_heads: int, vocabulary: int, tied: bool
) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
    }


def qwen3(*, width: int, inner: int, blocks: int, heads: int, tied: bool) -> dict[str, Any]:
    """With the key heads, head size and vocabulary that all of Qwen3's dense sizes have."""
    shape = llama(
        width=width, inner=inner, blocks=blocks, heads=heads, key_heads=8, vocabulary=151936, tied=tied
    )
    own = {"head_dim": 128, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    return shape | own | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
