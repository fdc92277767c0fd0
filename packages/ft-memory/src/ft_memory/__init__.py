"""Techniques that save memory or time in training, each one function that works on any torch model."""

from ft_memory.blocks import find_blocks
from ft_memory.checkpointing import checkpoint_blocks
from ft_memory.compiling import compile_blocks, compiles_bf16, missing_compiler
from ft_memory.compression import save_in_16_bits
from ft_memory.cross_entropy import linear_cross_entropy, linear_log_probs
from ft_memory.distillation import DistillationSums, linear_distillation
from ft_memory.heap import return_freed_memory, reuse_freed_memory, trim_heap
from ft_memory.offloading import offload_activations
from ft_memory.optim.accumulation import accumulate_without_bias
from ft_memory.optim.choice import OptimizerChoice
from ft_memory.optim.gradients import clip_gradients, scale_gradients, squared_gradient_norm
from ft_memory.optim.in_backward import step_in_backward
from ft_memory.peak import peak_memory_bytes
from ft_memory.precision import compute_in, computing_in, has_native_bf16
from ft_memory.streaming import StreamedWeights, stream_weights
from ft_memory.token_tiling import tile_over_tokens
from ft_memory.tracing import MemoryTrace, trace_memory
from ft_memory.transfer import send

__all__ = [
    "DistillationSums",
    "MemoryTrace",
    "OptimizerChoice",
    "StreamedWeights",
    "accumulate_without_bias",
    "checkpoint_blocks",
    "clip_gradients",
    "compile_blocks",
    "compiles_bf16",
    "compute_in",
    "computing_in",
    "find_blocks",
    "has_native_bf16",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_log_probs",
    "missing_compiler",
    "offload_activations",
    "peak_memory_bytes",
    "return_freed_memory",
    "reuse_freed_memory",
    "save_in_16_bits",
    "scale_gradients",
    "send",
    "squared_gradient_norm",
    "step_in_backward",
    "stream_weights",
    "tile_over_tokens",
    "trace_memory",
    "trim_heap",
]
