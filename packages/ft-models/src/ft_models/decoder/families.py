"""The native families: how each one's config.json departs from Llama's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ft_models.decoder.config import ModelConfig
from ft_models.decoder.rope import read_rope
from ft_models.decoder.settings import NotNative, Settings
from ft_models.decoder.spec import Mixture
from ft_models.errors import ModelError

_SLIDING, _FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    # transformers' class, as `architectures` names it.
    architecture: str
    # Gets the sizes and the RoPE that all families spell alike, and adds the rest.
    complete: Callable[[ModelConfig, Settings], ModelConfig]
    # What transformers assumes where config.json lacks the key, if not the same as for Llama.
    defaults: dict[str, Any] = field(default_factory=dict)
    activation_key: str = "hidden_act"
    partial_rope: bool = False
    # Whether `complete` reads a RoPE for each type of layer.
    rope_by_layer_type: bool = False
    # Kinds of RoPE that this family calls by another name.
    rope_names: dict[str, str] = field(default_factory=dict)


def _llama(config: ModelConfig, settings: Settings) -> ModelConfig:
    return replace(config, attention_bias=settings.flag("attention_bias"), mlp_bias=settings.flag("mlp_bias"))


def _mistral(config: ModelConfig, settings: Settings) -> ModelConfig:
    # transformers takes a Mistral that lists its layers' types for a Ministral, which follows them.
    return replace(config, windows=_windows(config, settings, lambda layer: True))


def _qwen2(config: ModelConfig, settings: Settings) -> ModelConfig:
    return replace(config, attention_bias=True, output_bias=False, windows=_qwen_windows(config, settings))


def _qwen3(config: ModelConfig, settings: Settings) -> ModelConfig:
    windows = _qwen_windows(config, settings)
    return replace(config, attention_bias=settings.flag("attention_bias"), qk_norm=True, windows=windows)


def _qwen3_moe(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.require(hidden_act="silu", layer_types=None)
    if settings.flag("output_router_logits"):
        raise ModelError(
            "output_router_logits asks for a load-balancing loss, which ft does not add: it would depend on "
            "how a step is cut into batches. Set it to false."
        )
    count = settings.size("num_local_experts" if "num_local_experts" in settings else "num_experts")
    per_token, step = settings.size("num_experts_per_tok"), settings.size("decoder_sparse_step", 1)
    if per_token > count:
        raise settings.error("num_experts_per_tok", f"at most the number of experts, {count}")
    listed = settings.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise settings.error("mlp_only_layers", "a list of layer numbers")
    dense = frozenset(i for i in range(config.num_hidden_layers) if i in listed or (i + 1) % step)
    inner = settings.size("moe_intermediate_size")
    return replace(
        config,
        attention_bias=settings.flag("attention_bias"),
        qk_norm=True,
        windows=(_window(settings) if settings.flag("use_sliding_window") else None,),
        experts=Mixture(count, per_token, inner, settings.flag("norm_topk_prob"), dense),
    )


def _gemma(config: ModelConfig, settings: Settings, full_every: int) -> ModelConfig:
    settings.require(use_bidirectional_attention=False)
    return replace(
        config,
        attention_bias=settings.flag("attention_bias"),
        sandwich_norms=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=settings.number("query_pre_attn_scalar") ** -0.5,
        attn_logit_softcapping=settings.optional_number("attn_logit_softcapping"),
        final_logit_softcapping=settings.optional_number("final_logit_softcapping"),
        windows=_windows(config, settings, lambda layer: (layer + 1) % full_every != 0),
    )


def _gemma2(config: ModelConfig, settings: Settings) -> ModelConfig:
    return _gemma(config, settings, full_every=2)


def _gemma3(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.require(attn_logit_softcapping=None)
    settings.size("sliding_window")  # It tells the layers of the two RoPEs apart, so it cannot be null.
    config = _gemma(config, settings, settings.size("sliding_window_pattern", 6))
    by_type = settings.object("rope_parameters")
    if by_type.keys() - {_SLIDING, _FULL}:
        raise settings.error("rope_parameters", f"an object of {_SLIDING} and {_FULL}")
    full, local = by_type.object(_FULL), by_type.object(_SLIDING)
    full.update(settings.object("rope_scaling"))
    local.setdefault("rope_theta", settings.number("rope_local_base_freq", 10_000))
    rope, local_rope = (
        read_rope(section, settings, config.max_position_embeddings, config.head_dim)
        for section in (full, local)
    )
    return replace(config, qk_norm=True, rope=rope, local_rope=local_rope)


def _phi3(config: ModelConfig, settings: Settings) -> ModelConfig:
    settings.require(resid_pdrop=0, embd_pdrop=0, layer_types=None)
    return replace(config, fused_projections=True, windows=(_window(settings),))


def _window(settings: Settings) -> int | None:
    return settings.size("sliding_window") if "sliding_window" in settings else None


def _windows(
    config: ModelConfig, settings: Settings, slides: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """From `layer_types`, or in a config.json that is older than that key from the family's rule."""
    sliding: Iterable[bool] = map(slides, range(config.num_hidden_layers))
    if "layer_types" in settings:
        kinds = settings["layer_types"]
        if not isinstance(kinds, list) or len(kinds) != config.num_hidden_layers:
            raise settings.error("layer_types", f"a list of {config.num_hidden_layers}, one for each layer")
        if others := [kind for kind in kinds if kind not in (_SLIDING, _FULL)]:
            raise NotNative(f"layer_types has {others[0]!r}, which ft's own decoder does not compute")
        sliding = (kind == _SLIDING for kind in kinds)
    return tuple(_window(settings) if each else None for each in sliding)


def _qwen_windows(config: ModelConfig, settings: Settings) -> tuple[int | None, ...]:
    if not settings.flag("use_sliding_window"):
        settings = Settings(settings | {"sliding_window": None})
    first = settings.size("max_window_layers", 28, least=0)
    return _windows(config, settings, lambda layer: layer >= first)


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_GEMMA = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}

# By model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family(
        "MistralForCausalLM",
        _mistral,
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        _QWEN
        | {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _gemma2,
        _GEMMA
        | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        activation_key="hidden_activation",
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma3,
        _GEMMA | {"max_position_embeddings": 131072, "rope_theta": 1_000_000},
        activation_key="hidden_activation",
        rope_by_layer_type=True,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        _phi3,
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        partial_rope=True,
        rope_names={"su": "longrope", "yarn": "longrope"},
    ),
}
