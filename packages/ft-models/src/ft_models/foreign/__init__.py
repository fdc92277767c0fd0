"""Models whose layers come from transformers, which is imported only once such a model is read."""

import torch

from ft_models.foreign.config import ForeignConfig, read_foreign_config
from ft_models.foreign.mllama import LlamaVision
from ft_models.foreign.model import ForeignLM
from ft_models.foreign.smolvlm import SmolVLM
from ft_models.foreign.vision import VisionLM

__all__ = ["ForeignConfig", "ForeignLM", "VisionLM", "build_foreign", "read_foreign_config"]


def build_foreign(config: ForeignConfig, dtype: torch.dtype) -> ForeignLM:
    if config.image_tokens is None:
        return ForeignLM(config, dtype)
    return (LlamaVision if config.model_type == "mllama" else SmolVLM)(config, dtype)
