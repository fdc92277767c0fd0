"""The native decoder. A family turns config.json into a `ModelConfig`, which gives each layer a `LayerSpec`."""

from ft_models.decoder.config import ModelConfig
from ft_models.decoder.model import CausalLM, Decoder

__all__ = ["CausalLM", "Decoder", "ModelConfig"]
