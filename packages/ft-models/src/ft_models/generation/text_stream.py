"""Token ids to text as they arrive."""

from collections.abc import Sequence
from typing import Protocol

_REPLACEMENT = "\ufffd"
# A character spans at most four tokens, so these hold at least one whole one.
_CONTEXT_TOKENS = 8


class Decoder(Protocol):
    """What the engine needs of a tokenizer."""

    @property
    def vocab_size(self) -> int: ...

    def decode(self, ids: Sequence[int], /) -> str: ...


class TextStream:
    """The text that tokens add to those `after` which they come. It ends before the first of `stops`."""

    def __init__(self, tokenizer: Decoder, after: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # A token's text depends on what is before it: SentencePiece drops the space that a text starts with.
        self._context = list(after[-_CONTEXT_TOKENS:])
        while self._context and tokenizer.decode(self._context).startswith(_REPLACEMENT):
            del self._context[0]
        self._waiting: list[int] = []
        self._held = ""
        self.text = ""
        """It never ends inside a character, or with what may be the start of a stop."""

    def add(self, token: int) -> bool:
        """Whether a stop has come."""
        if token >= self._tokenizer.vocab_size:  # Embeddings are often padded beyond the vocabulary.
            return False
        self._waiting.append(token)
        piece = self._piece()
        new = self._held + piece
        # A token may finish a stop and also begin a character.
        if ends := [new.index(stop) for stop in self._stops if stop in new.rstrip(_REPLACEMENT)]:
            self.text, self._held, self._waiting = self.text + new[: min(ends)], "", []
            return True
        if not piece or piece.endswith(_REPLACEMENT):
            return False
        self._context, self._waiting = self._waiting, []
        doubtful = (
            start for start in range(len(new)) if any(stop.startswith(new[start:]) for stop in self._stops)
        )
        certain = next(doubtful, len(new))
        self.text, self._held = self.text + new[:certain], new[certain:]
        return False

    def close(self) -> None:
        """No more tokens come, so what was held back is text too."""
        self.text += self._held + (self._piece() if self._waiting else "")
        self._held, self._waiting = "", []

    def _piece(self) -> str:
        decode = self._tokenizer.decode
        before, text = decode(self._context), decode(self._context + self._waiting)
        return text[len(before) :] if text.startswith(before) else decode(self._waiting)
