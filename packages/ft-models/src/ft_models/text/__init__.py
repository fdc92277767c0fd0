"""Text to token ids: tokenizers, chat templates and target masks."""

from ft_models.text.named_templates import TEMPLATE_NAMES
from ft_models.text.rendered import Encoded, Rendered
from ft_models.text.template import ChatError, default_template
from ft_models.text.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "TEMPLATE_NAMES",
    "ChatError",
    "Encoded",
    "Rendered",
    "Tokenizer",
    "default_template",
    "load_tokenizer",
]
