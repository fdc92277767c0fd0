"""A rough model of time, good for ranking mechanics. Times are counted in floating-point operations."""

from dataclasses import dataclass
from typing import NamedTuple

import ft_memory
import ft_models
from ft_recipes.mechanics import Mechanics, activations_per_token
from ft_recipes.planning.question import Question


class _Prices(NamedTuple):
    flops_per_second: float
    pass_tokens: int
    """A pass takes as long as it would with this many more tokens, for reading the weights."""
    streamed_pass_tokens: int
    flops_per_offloaded_byte: float
    compile_seconds: float
    compile_gain_times_width: float
    """Compiling fuses elementwise work, whose share of a step falls with the model's width."""


# The CPU's are estimates from runs on two AVX2 cores, where compiling showed no gain.
# The GPU's are assumptions for an H100, and have not been timed.
_CPU = _Prices(120e9, 50, 10, 60, 60, 0)
_GPU = _Prices(400e12, 300, 8000, 8000, 60, 400)
# The part of a block's forward that is run again: its last product is not needed.
_RECOMPUTED = 0.8
_REPAID_TIMES = 2


@dataclass(frozen=True)
class Costs:
    question: Question
    block_parameters: float
    """In all blocks together."""

    @classmethod
    def of(cls, question: Question) -> "Costs":
        blocks = ft_memory.find_blocks(ft_models.build_model(question.architecture))
        return cls(question, sum(p.numel() for block in blocks for p in block.parameters()))

    @property
    def _prices(self) -> _Prices:
        return _CPU if self.question.device_type == "cpu" else _GPU

    def per_token(self, mechanics: Mechanics, pass_tokens: int) -> float:
        question, prices, model = self.question, self._prices, self.question.architecture
        products = 2 if question.config.lora else 3
        flops = 2 * products * (self.block_parameters + model.vocab_size * model.hidden_size)
        flops += 2 * _RECOMPUTED * self.block_parameters * mechanics.checkpointed_blocks / question.blocks
        fixed = prices.pass_tokens + mechanics.stream_weights * prices.streamed_pass_tokens
        flops *= 1 + fixed / pass_tokens
        if mechanics.offloading:
            moved = (
                activations_per_token(model, mechanics.checkpointed_blocks) * mechanics.compute_dtype.itemsize
            )
            flops += moved * prices.flops_per_offloaded_byte
        return flops

    def compile_repays(self, mechanics: Mechanics) -> bool:
        question, prices, workload = self.question, self._prices, self.question.workload
        tokens = workload.steps * workload.step_tokens
        seconds = tokens * self.per_token(mechanics, mechanics.micro_batch_tokens) / prices.flops_per_second
        gain = min(0.3, prices.compile_gain_times_width / question.architecture.hidden_size)
        return seconds * gain > _REPAID_TIMES * prices.compile_seconds
