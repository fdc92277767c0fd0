"""What a run wants its rows turned into."""

from typing import NamedTuple

from ft_models.text import Tokenizer
from ft_recipes.data.images import ImageTokens


class Encoding(NamedTuple):
    tokenizer: Tokenizer
    pairs: bool
    image_tokens: ImageTokens | None
    questions: bool = False
    """Each conversation gives only its last answer, after the prompt that generation would send."""
