"""What the native decoder computes, as data."""

from dataclasses import dataclass

import torch

from ft_models.rope import Rope


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, which takes the MLP's place in all but the `dense_layers`."""

    count: int
    per_token: int
    intermediate_size: int
    # Whether the shares of a token's experts are scaled to add up to one.
    normalised: bool
    dense_layers: frozenset[int] = frozenset()


@dataclass(frozen=True)
class ModelConfig:
    """Fields carry their names in config.json, where they have one. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    rope: Rope
    dtype: torch.dtype

    model_type: str = "llama"
    hidden_act: str = "silu"
    # Of o_proj. None follows attention_bias.
    output_bias: bool | None = None
    # qkv_proj and gate_up_proj, in place of five projections.
    fused_projections: bool = False
    # An RMSNorm of each query and key head.
    qk_norm: bool = False
    # Norms after attention and the MLP, as well as before them.
    sandwich_norms: bool = False
    # Added to the weight of every norm.
    norm_offset: float = 0.0
    embedding_scale: float | None = None
    # None is head_dim ** -0.5.
    attention_scale: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    # A pattern that repeats over the layers; see `window`.
    windows: tuple[int | None, ...] = (None,)
    # Replaces `rope` in the layers that have a window.
    local_rope: Rope | None = None
    experts: Mixture | None = None

    def window(self, layer: int) -> int | None:
        """How many tokens a token sees in this layer, itself included. None is all before it."""
        return self.windows[layer % len(self.windows)]
