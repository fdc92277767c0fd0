"""Replaying the decoder's blocks as CUDA graphs, where launching their kernels takes longer than running them.

A graph has fixed sizes, so each pass is padded to the largest so far, with documents that get no gradient.
It has never run on a GPU.
"""

import logging
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ft_models.decoder.config import ModelConfig
from ft_models.decoder.mixers import Context
from ft_models.decoder.model import CausalLM
from ft_models.graphs.capture import Passes, Recording, Trial
from ft_models.ops.attention import has_flash_kernel
from ft_models.transfer import send

logger = logging.getLogger(__name__)

_TOKEN_STEP, _FEWEST_SLOTS = 512, 8
_WORTHWHILE_TIME = 0.9
# Far above rounding. It is there to catch a kernel that mishandles empty documents or being recorded.
_NORM_TOLERANCE = 0.1


def replay_obstacle(config: object) -> str | None:
    """Why `replay_blocks` cannot work on a model with this config, if it cannot."""
    if not isinstance(config, ModelConfig):
        return "transformers builds this model"
    if config.experts is not None:
        return "the work of a mixture of experts depends on its routing"
    if config.attn_logit_softcapping is not None:
        return "soft-capped attention loops over the documents"
    return None


def replay_blocks(model: nn.Module, enabled: bool = True) -> None:
    """Run the blocks of training passes as CUDA graphs, for as long as a trial shows them to be faster.

    The blocks must do the same in every pass: no dropout, hooks, checkpointing or sharding. Each forward needs its
    backward before the next. It applies where attention has its flash kernel, and holds one pass's memory for good.
    """
    if obstacle := replay_obstacle(getattr(model, "config", None)):
        raise ValueError(f"CUDA graphs cannot be used, as {obstacle}.")
    assert isinstance(model, CausalLM)
    model.model.replay = _Replay(model) if enabled else None


def is_replaying(model: nn.Module) -> bool:
    """Whether `replay_blocks` is in force, and has not given up."""
    return isinstance(model, CausalLM) and model.model.replay is not None


class Capacity(NamedTuple):
    tokens: int = 0
    longest: int = 0
    slots: int = 0

    def holds(self, lengths: Sequence[int]) -> bool:
        fits = sum(lengths) <= self.tokens and max(lengths) <= self.longest
        return fits and len(self._padded(lengths)) <= self.slots

    def grown_for(self, lengths: Sequence[int]) -> "Capacity":
        tokens, longest = (-(size // -_TOKEN_STEP) * _TOKEN_STEP for size in (sum(lengths), max(lengths)))
        grown = Capacity(max(self.tokens, tokens), max(self.longest, longest))
        slots = len(lengths) + -(grown.tokens // -grown.longest)
        return grown._replace(slots=max(self.slots, _FEWEST_SLOTS, 1 << (slots - 1).bit_length()))

    def offsets(self, lengths: Sequence[int]) -> Tensor:
        """Padded document offsets: the real documents, then those of padding, then empty ones."""
        padded = self._padded(lengths)
        return torch.tensor([0, *accumulate(padded + [0] * (self.slots - len(padded)))], dtype=torch.int32)

    def _padded(self, lengths: Sequence[int]) -> list[int]:
        """`lengths` and documents of padding. Tokens outside all documents would stay unwritten, perhaps NaN."""
        whole, rest = divmod(self.tokens - sum(lengths), self.longest)
        return [*lengths, *[self.longest] * whole, *[rest] * (rest > 0)]


class _Blocks(nn.Module):
    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, hidden: Tensor, contexts: Sequence[Context]) -> Tensor:
        for block, context in zip(self.layers, contexts, strict=True):
            hidden = block(hidden, context)
        return hidden


def _tables(contexts: Sequence[Context]) -> list[Tensor]:
    """The distinct cosines and sines."""
    return list({id(table): table for context in contexts for table in (context.cos, context.sin)}.values())


class _Replay:
    def __init__(self, model: CausalLM) -> None:
        self._blocks, self._head_dim = _Blocks(model.model.layers), model.config.head_dim
        self._decoder: Any = weakref.proxy(model.model)
        self._capacity = Capacity()
        self._recording: Recording | None = None
        self._contexts: list[Context] = []
        self._parameters: list[nn.Parameter] = []
        self._recorded_state: object = None
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, hidden: Tensor, contexts: Sequence[Context]) -> Tensor:
        if not has_flash_kernel(hidden, self._head_dim):
            self._give_up("Attention has no flash kernel for this model on this device")
            return self._blocks(hidden, contexts)
        lengths = contexts[0].documents.offsets.diff().tolist()
        if not self._capacity.holds(lengths) or self._state(hidden) != self._recorded_state:
            self._record(hidden, contexts, lengths)
        if self._recording is None:
            return self._blocks(hidden, contexts)
        self._set(contexts, lengths)
        return self._recording(hidden)

    def _give_up(self, cause: str, level: int = logging.WARNING) -> None:
        logger.log(level, "%s, so training goes on without CUDA graphs.", cause)
        self._decoder.replay = None

    def _state(self, hidden: Tensor) -> object:
        """What must stay the same for a recording to remain valid."""
        return hidden.dtype, hidden.requires_grad, [(p.data_ptr(), p.requires_grad) for p in self._parameters]

    def _set(self, contexts: Sequence[Context], lengths: Sequence[int]) -> None:
        offsets = self._contexts[0].documents.device_offsets
        offsets.copy_(send(self._capacity.offsets(lengths), offsets.device))
        for padded, table in zip(_tables(self._contexts), _tables(contexts), strict=True):
            padded[: len(table)] = table

    def _record(self, hidden: Tensor, contexts: Sequence[Context], lengths: Sequence[int]) -> None:
        self._recording, self._recorded_state = None, None
        self._capacity = self._capacity.grown_for(lengths)
        self._contexts = self._padded_contexts(contexts, lengths)
        self._set(contexts, lengths)
        self._stream = self._stream or torch.cuda.Stream(hidden.device)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # What is cached for one stream does not serve another.
        with torch.cuda.stream(self._stream):
            recording, plain, replayed = self._try(hidden, contexts, self._stream)
        torch.cuda.synchronize()
        if not torch.allclose(replayed.norms, plain.norms, rtol=_NORM_TOLERANCE, atol=1e-6, equal_nan=True):
            self._give_up("Replaying gives another result on this machine")
        elif replayed.seconds > _WORTHWHILE_TIME * plain.seconds:
            self._give_up("The GPU is kept busy as it is", logging.INFO)
        else:
            self._recording, self._parameters = recording, list(self._blocks.parameters())
            self._recorded_state = self._state(hidden)
        del recording
        torch.cuda.empty_cache()

    def _try(
        self, hidden: Tensor, contexts: Sequence[Context], stream: torch.cuda.Stream
    ) -> tuple[Recording, Trial, Trial]:
        passes, tokens = Passes(self._blocks), len(hidden)
        values = hidden.detach().requires_grad_(hidden.requires_grad)
        padded = hidden.new_zeros(self._capacity.tokens, hidden.shape[1]).requires_grad_(hidden.requires_grad)
        grad = torch.randn(padded.shape, device=padded.device, generator=torch.Generator(padded.device)).to(
            padded
        )
        # Whatever happens only once, such as compiling, cannot be recorded.
        passes.both(grad, padded, self._contexts)
        plain = Trial.of(lambda: passes.both(grad[:tokens], values, contexts))
        recording = Recording(passes, stream, padded, self._contexts)

        def replay() -> list[Tensor | None]:
            output, turn = recording.forward(values.detach())
            return [output, *recording.backward(grad[:tokens], turn)]

        replay()  # The first one also sends the graphs to the device.
        return recording, plain, Trial.of(replay)

    def _padded_contexts(self, contexts: Sequence[Context], lengths: Sequence[int]) -> list[Context]:
        capacity, documents = self._capacity, contexts[0].documents
        offsets = capacity.offsets(lengths).to(documents.device_offsets.device)
        # The flash kernel reads only these two.
        documents = documents._replace(device_offsets=offsets, longest=capacity.longest)
        tables = {
            id(table): table.new_zeros(capacity.tokens, *table.shape[1:]) for table in _tables(contexts)
        }
        return [
            c._replace(documents=documents, cos=tables[id(c.cos)], sin=tables[id(c.sin)]) for c in contexts
        ]
