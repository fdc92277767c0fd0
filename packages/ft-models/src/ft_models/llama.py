"""The Llama decoder over a flat token stream, with Hugging Face's parameter names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ft_models.attention import Documents, attend
from ft_models.config import ModelConfig
from ft_models.layers import RMSNorm, swiglu
from ft_models.rope import rotate


class Context(NamedTuple):
    """What every block needs besides the hidden states."""

    documents: Documents
    cos: Tensor
    sin: Tensor


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.attention_bias
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.head_dim = config.head_dim
        self.q_proj = nn.Linear(hidden, queries, bias, dtype=dtype)
        self.k_proj = nn.Linear(hidden, keys, bias, dtype=dtype)
        self.v_proj = nn.Linear(hidden, keys, bias, dtype=dtype)
        self.o_proj = nn.Linear(queries, hidden, bias, dtype=dtype)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        heads = (-1, self.head_dim)
        query = rotate(self.q_proj(hidden).unflatten(-1, heads), context.cos, context.sin)
        key = rotate(self.k_proj(hidden).unflatten(-1, heads), context.cos, context.sin)
        value = self.v_proj(hidden).unflatten(-1, heads)
        return self.o_proj(attend(query, key, value, context.documents).flatten(1))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = nn.Linear(hidden, inner, bias, dtype=dtype)
        self.up_proj = nn.Linear(hidden, inner, bias, dtype=dtype)
        self.down_proj = nn.Linear(inner, hidden, bias, dtype=dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.self_attn = Attention(config, dtype)
        self.mlp = MLP(config, dtype)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, dtype)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, dtype)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), context)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, dtype=dtype)
        self.layers = nn.ModuleList(Block(config, dtype) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, dtype)

    def forward(self, input_ids: Tensor, documents: Documents) -> Tensor:
        hidden = self.embed_tokens(input_ids)
        cos, sin = self.config.rope.tables(documents.positions, self.config.head_dim)
        context = Context(documents, cos.to(hidden.dtype), sin.to(hidden.dtype))
        for block in self.layers:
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

    def get_output_embeddings(self) -> nn.Linear | nn.Embedding:
        return self.model.embed_tokens if self.config.tie_word_embeddings else self.lm_head

    def forward(
        self,
        input_ids: Tensor,
        lengths: Sequence[int] | None = None,
        loss_fn: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Run documents of the given `lengths`, laid end to end in the 1-D `input_ids`.

        Returns the logits, or `loss_fn(hidden_states, head_weight)`.
        """
        lengths = [len(input_ids)] if lengths is None else lengths
        if input_ids.ndim != 1 or sum(lengths) != len(input_ids) or min(lengths, default=0) < 1:
            raise ValueError(
                f"input_ids must be 1-D and lengths must be positive and add up to its size; "
                f"got shape {tuple(input_ids.shape)} and lengths {list(lengths)}."
            )
        if max(lengths) > self.config.max_position_embeddings:
            raise ValueError(
                f"A document has {max(lengths)} tokens; the model takes {self.config.max_position_embeddings}."
            )
        hidden = self._hidden_states(input_ids, lengths)
        weight = self.get_output_embeddings().weight
        return hidden @ weight.to(hidden.dtype).T if loss_fn is None else loss_fn(hidden, weight)

    def _hidden_states(self, input_ids: Tensor, lengths: Sequence[int]) -> Tensor:
        """On a CPU, an opening that all documents have, such as a system prompt, is computed once."""
        first, *others = documents = input_ids.split(list(lengths))
        shared = 0
        if input_ids.is_cpu and others:
            openings = torch.stack([document[: min(lengths) - 1] for document in documents])
            shared = int((openings == openings[0]).all(0).cumprod(0).sum())
        if not shared:
            return self.model(input_ids, Documents.of(lengths, input_ids.device))
        tails = [document[shared:] for document in others]
        hidden = self.model(torch.cat([first, *tails]), Documents.of(lengths, input_ids.device, shared))
        head, *rest = hidden.split([len(first), *map(len, tails)])
        return torch.cat([head, *(part for tail in rest for part in (head[:shared], tail))])
