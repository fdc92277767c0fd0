"""The Llama decoder over a flat token stream, with the departures that other families make from it.

Parameters carry Hugging Face's names.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ft_models.architecture import ModelConfig
from ft_models.attention import UNLIMITED, Documents, attend, check_lengths
from ft_models.cache import Cache, LayerCache
from ft_models.experts import SparseMLP
from ft_models.layers import Norm, RMSNorm, gated, head_from, unchanged
from ft_models.projection import project
from ft_models.rope import Rope, rotate, rotation_matrix


class Context(NamedTuple):
    """What a block needs besides the hidden states. Blocks that differ only in this share a compiled graph."""

    documents: Documents
    cos: Tensor
    sin: Tensor
    # Takes the place of the two above when one token continues a cache.
    rotation: Tensor | None
    window: int
    cache: LayerCache | None


def _norm(config: ModelConfig, dtype: torch.dtype, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or config.hidden_size, config.rms_norm_eps, dtype, config.norm_offset)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.attention_bias
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.head_dim, self.widths = config.head_dim, (queries, keys, keys)
        self.fused, self.qk_norm = config.fused_projections, config.qk_norm
        self.scale, self.softcap = config.attention_scale, config.attn_logit_softcapping
        if self.fused:
            self.qkv_proj = nn.Linear(hidden, sum(self.widths), bias, dtype=dtype)
        else:
            self.q_proj = nn.Linear(hidden, queries, bias, dtype=dtype)
            self.k_proj = nn.Linear(hidden, keys, bias, dtype=dtype)
            self.v_proj = nn.Linear(hidden, keys, bias, dtype=dtype)
        output_bias = bias if config.output_bias is None else config.output_bias
        self.o_proj = nn.Linear(queries, hidden, output_bias, dtype=dtype)
        if self.qk_norm:
            self.q_norm = _norm(config, dtype, config.head_dim)
            self.k_norm = _norm(config, dtype, config.head_dim)

    def forward(self, hidden: Tensor, context: Context, norm: Norm = unchanged) -> Tensor:
        documents, cos, sin, rotation, window, cache = context
        query, key, value = self._heads(hidden, norm)
        if self.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        if cache is not None and rotation is not None:
            heads = cache.attend(query @ rotation, key @ rotation, value, self.scale, self.softcap)
            return self.o_proj(heads.flatten(1))
        query = rotate(query, cos, sin)
        key = rotate(key, cos, sin)
        if cache is not None:
            cache.start(key, value)
        return self.o_proj(attend(query, key, value, documents, window, self.scale, self.softcap).flatten(1))

    def _heads(self, hidden: Tensor, norm: Norm) -> list[Tensor]:
        if self.fused:
            query, key, value = project([self.qkv_proj], norm, hidden)[0].split(self.widths, -1)
            value = value.contiguous()  # Saved as a view, it would keep all three alive until backward.
        else:
            query, key, value = project([self.q_proj, self.k_proj, self.v_proj], norm, hidden)
        return [stream.view(hidden.shape[0], -1, self.head_dim) for stream in (query, key, value)]


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.fused, self.activation = config.fused_projections, config.hidden_act
        if self.fused:
            self.gate_up_proj = nn.Linear(hidden, 2 * inner, bias, dtype=dtype)
        else:
            self.gate_proj = nn.Linear(hidden, inner, bias, dtype=dtype)
            self.up_proj = nn.Linear(hidden, inner, bias, dtype=dtype)
        self.down_proj = nn.Linear(inner, hidden, bias, dtype=dtype)

    def forward(self, hidden: Tensor, norm: Norm = unchanged) -> Tensor:
        if self.fused:
            gate, up = project([self.gate_up_proj], norm, hidden)[0].chunk(2, -1)
        else:
            gate, up = project([self.gate_proj, self.up_proj], norm, hidden)
        return project([self.down_proj], self._gated, gate, up)[0]

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return gated(gate, up, self.activation)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype, index: int) -> None:
        super().__init__()
        self.self_attn = Attention(config, dtype)
        self.mlp: nn.Module
        if config.experts is None or index in config.experts.dense_layers:
            self.mlp = MLP(config, dtype)
        else:
            self.mlp = SparseMLP(config.hidden_size, config.experts, dtype)
        self.input_layernorm = _norm(config, dtype)
        self.post_attention_layernorm = _norm(config, dtype)
        self.sandwich_norms = config.sandwich_norms
        if self.sandwich_norms:
            self.pre_feedforward_layernorm = _norm(config, dtype)
            self.post_feedforward_layernorm = _norm(config, dtype)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        if self.sandwich_norms:
            hidden = hidden + self.post_attention_layernorm(
                self.self_attn(hidden, context, self.input_layernorm)
            )
            return hidden + self.post_feedforward_layernorm(self.mlp(hidden, self.pre_feedforward_layernorm))
        hidden = hidden + self.self_attn(hidden, context, self.input_layernorm)
        return hidden + self.mlp(hidden, self.post_attention_layernorm)


class Decoder(nn.Module):
    replay: Callable[[Tensor, list[Context]], Tensor] | None = None
    """Runs the blocks of a training pass in place of the loop below."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, dtype=dtype)
        self.layers = nn.ModuleList(Block(config, dtype, index) for index in range(config.num_hidden_layers))
        self.norm = _norm(config, dtype)

    def forward(self, input_ids: Tensor, documents: Documents, cache: Cache | None = None) -> Tensor:
        config, hidden = self.config, self.embed_tokens(input_ids)
        if config.embedding_scale is not None:
            # Rounded to the activations' dtype first, as it was when Gemma was trained.
            hidden = hidden * hidden.new_full((), config.embedding_scale)
        stepping = cache is not None and cache.length > len(input_ids)

        def angles(rope: Rope) -> tuple[Tensor, Tensor, Tensor | None]:
            tables = rope.tables(documents.positions, config.head_dim, documents.device_offsets)
            cos, sin = (table.to(hidden.dtype) for table in tables)
            return cos, sin, rotation_matrix(cos, sin, config.head_dim) if stepping else None

        full = angles(config.rope)
        local = full if config.local_rope is None else angles(config.local_rope)
        contexts = []
        for index in range(len(self.layers)):
            window, own_cache = config.window(index), None if cache is None else cache.layers[index]
            contexts.append(Context(documents, *(local if window else full), window or UNLIMITED, own_cache))
        if self.replay is not None and self.training and torch.is_grad_enabled() and cache is None:
            return self.norm(self.replay(hidden, contexts))
        for block, context in zip(self.layers, contexts, strict=True):
            hidden = block(hidden, context)
        return self.norm(hidden)


class CausalLM(nn.Module):
    """A tied model has no `lm_head`: one parameter cannot come untied when allocated, sharded or saved."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config, dtype)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Linear | nn.Embedding:
        return self.model.embed_tokens if self.config.tie_word_embeddings else self.lm_head

    def untie_head(self) -> None:
        """Give a tied model a head of its own, which starts as a copy of the embedding."""
        self.lm_head = head_from(self.model.embed_tokens.weight)
        self.config = dataclasses.replace(self.config, tie_word_embeddings=False)

    def forward(
        self,
        input_ids: Tensor,
        lengths: Sequence[int] | None = None,
        loss_fn: Callable[..., Tensor] | None = None,
        *,
        cache: Cache | None = None,
    ) -> Tensor:
        """Run documents of the given `lengths`, laid end to end in the 1-D `input_ids`.

        Returns the logits, or `loss_fn(hidden_states, head_weight)`, to which a model that soft-caps its
        logits adds `softcap=`. With a `cache`, the ids continue the one document that it holds.
        """
        lengths = [len(input_ids)] if lengths is None else lengths
        check_lengths(input_ids, lengths, self.config.max_position_embeddings)
        if cache is None:
            hidden = self._hidden_states(input_ids, lengths)
        else:
            (length,) = lengths
            documents = Documents.of(lengths, input_ids.device)
            documents = documents._replace(positions=documents.positions + cache.advance(length))
            hidden = self.model(input_ids, documents, cache)
        weight, softcap = self.get_output_embeddings().weight, self.config.final_logit_softcapping
        if loss_fn is not None:
            return loss_fn(hidden, weight) if softcap is None else loss_fn(hidden, weight, softcap=softcap)
        logits = hidden @ weight.to(hidden.dtype).T
        return logits if softcap is None else (logits / softcap).tanh() * softcap

    def angles_agree(self, shorter: int, longer: int) -> bool:
        """Whether the tokens that documents of these lengths start with are computed alike in both."""
        ropes = self.config.rope, self.config.local_rope
        return all(rope is None or rope.agrees(shorter, longer) for rope in ropes)

    def _hidden_states(self, input_ids: Tensor, lengths: Sequence[int]) -> Tensor:
        """On a CPU, an opening that all documents have, such as a system prompt, is computed once."""
        first, *others = documents = input_ids.split(list(lengths))
        shared = 0
        if input_ids.is_cpu and others and self.angles_agree(min(lengths), max(lengths)):
            openings = torch.stack([document[: min(lengths) - 1] for document in documents])
            shared = int((openings == openings[0]).all(0).cumprod(0).sum())
        if not shared:
            return self.model(input_ids, Documents.of(lengths, input_ids.device))
        tails = [document[shared:] for document in others]
        hidden = self.model(torch.cat([first, *tails]), Documents.of(lengths, input_ids.device, shared))
        head, *rest = hidden.split([len(first), *map(len, tails)])
        return torch.cat([head, *(part for tail in rest for part in (head[:shared], tail))])
