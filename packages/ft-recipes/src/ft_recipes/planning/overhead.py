"""The memory that a trace does not see. The CPU's figures are measured; the GPU's are allowances."""

from collections.abc import Mapping

from ft_recipes.mechanics import Mechanics
from ft_recipes.planning.question import Question

_MIB = 2**20
# The code of the kernels that a step runs, the BLAS's buffers, and the tiles that weights are decoded into.
_CPU_KERNELS = 90 * _MIB
_IMPORTED_COMPILER = 150 * _MIB
_COMPILING = 150 * _MIB
_CUDA_CONTEXT = 512 * _MIB
_DECODED_TILE = 128 * _MIB
_GPU_ALLOCATOR_WASTE = 0.1


def overhead(question: Question, mechanics: Mechanics, tokens: int, traced: Mapping[str, float]) -> float:
    config = question.config
    quantized = bool(config.lora and config.lora.quantize_base)
    if question.device_type != "cpu":
        decodes = quantized or mechanics.dtype != mechanics.compute_dtype
        return _CUDA_CONTEXT + decodes * _DECODED_TILE + _GPU_ALLOCATOR_WASTE * traced["activations"]
    imports_compiler = quantized or mechanics.compile or config.fsdp or mechanics.checkpointed_blocks
    return (
        question.resident
        + _CPU_KERNELS
        + bool(imports_compiler) * _IMPORTED_COMPILER
        + mechanics.compile * _COMPILING
    )
