"""A text with its targets, before and after it is tokenised."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]

SPECIAL_TEXT = (
    "the text spells one of the model's special tokens, which is read as that token, as it is at inference. "
    "Remove it if it is not meant as one."
)
TEXT_TERMINATOR = (
    "the end of a turn or text is not read as one token by this tokenizer, so generation will not stop "
    "there. Check that the chat template and tokenizer belong to this model, or set added_tokens."
)


class Rendered(NamedTuple):
    """A text ready to be tokenised."""

    text: str
    targets: list[Span]
    """The ranges of characters to train on."""
    notes: tuple[str, ...] = ()
    """What its author should be told."""
    chat_token_ids: frozenset[int] = frozenset()
    """The added tokens that the chat template wrote."""
    first_ids: tuple[int, ...] = ()
    """Tokens to put before those of the text."""
    prompt_length: int = 0
    """The characters before the last turn. They keep the ids that they have as a prompt, whatever follows."""
    earlier: tuple["Rendered", ...] = ()
    """Further examples, for the turns of the conversation that `text` does not hold as they were generated."""
    template_kwargs: Mapping[str, Any] = MappingProxyType({})
    """Those that this conversation brought, or that were chosen for it."""

    @property
    def examples(self) -> list["Rendered"]:
        """Each text to train on, in the order of their turns."""
        return [*self.earlier, self._replace(earlier=())] if self.earlier else [self]


class Encoded(NamedTuple):
    """Token ids, and for each whether it is a target. The first never is."""

    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]
