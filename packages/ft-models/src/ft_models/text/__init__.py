"""Text to token ids: tokenizers, chat templates and target masks."""

from ft_models.text.named_templates import TEMPLATE_NAMES
from ft_models.text.template import ChatError
from ft_models.text.tokenizer import Encoded, Tokenizer, load_tokenizer
from ft_models.text.turns import Rendered

__all__ = ["TEMPLATE_NAMES", "ChatError", "Encoded", "Rendered", "Tokenizer", "load_tokenizer"]
