"""Text to token ids: tokenizers, chat templates and target masks."""

from ft_models.text.template import ChatError
from ft_models.text.tokenizer import Encoded, Tokenizer, load_tokenizer
from ft_models.text.turns import Rendered

__all__ = ["ChatError", "Encoded", "Rendered", "Tokenizer", "load_tokenizer"]
