"""From ranges of characters to a mask over tokens.

The text is tokenised whole, so the ids are those that inference sees. tokenizers 1.0 gives no offsets, so a
position is found by tokenising the text that leads up to it from the nearest special token.
"""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from ft_models.text.turns import Rendered
from ft_models.text.vocabulary import Vocabulary, shared_length

_LONGEST_REMEMBERED_PIECE = 64
_MOST_REMEMBERED_PIECES = 1000


class Masker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._is_special = np.zeros(vocabulary.size, dtype=bool)
        self._is_special[list(vocabulary.special.values())] = True
        self._pieces: dict[str, list[int]] = {}

    def mask(self, rendered: Rendered, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
        """True for each token that overlaps a target range, except the first, which nothing predicts."""
        text = rendered.text
        mask = np.zeros(len(ids), dtype=bool)
        if rendered.targets == [(0, len(text))]:
            mask[1:] = True
            return mask
        if skipped := len(rendered.first_ids):
            mask[skipped:] = self.mask(rendered._replace(first_ids=()), ids[skipped:])
            return mask
        characters, tokens = self._anchors(text, ids)

        def locate(position: int) -> tuple[int, bool]:
            anchor = max(bisect_left(characters, position) - 1, 0)
            count, exact = self._tokens_within(text[characters[anchor] : position], ids[tokens[anchor] :])
            return tokens[anchor] + count, exact

        for start, end in rendered.targets:
            last, exact = locate(end)
            mask[locate(start)[0] : last if exact else last + 1] = True
        mask[:1] = False
        return mask

    def _anchors(self, text: str, ids: NDArray[np.int32]) -> tuple[list[int], list[int]]:
        """The character and token positions of the start and of each special token."""
        found = list(self._vocabulary.special_pattern.finditer(text))
        tokens = np.flatnonzero(self._is_special[ids])
        # They differ where the tokenizer wrote an unknown token, or matches one only as a whole word.
        if [self._vocabulary.special[match[0]] for match in found] != ids[tokens].tolist():
            return [0], [0]
        return [0, *(match.start() for match in found)], [0, *tokens.tolist()]

    def _tokens_within(self, piece: str, ids: NDArray[np.int32]) -> tuple[int, bool]:
        """How many of `ids` lie wholly inside `piece`, and whether they fill it."""
        alone = self._encode(piece)
        in_context = ids[: len(alone)].tolist()
        if in_context == alone:
            return len(alone), True
        # The end of the piece was tokenised together with what follows it.
        count = shared_length(alone, in_context)
        whole = self._vocabulary.decode(alone)
        while count < len(ids) and whole.startswith(self._vocabulary.decode(ids[: count + 1].tolist())):
            count += 1
        return count, self._vocabulary.decode(ids[:count].tolist()) == whole

    def _encode(self, piece: str) -> list[int]:
        if (ids := self._pieces.get(piece)) is None:
            ids = self._vocabulary.encode(piece)
            if len(piece) <= _LONGEST_REMEMBERED_PIECE and len(self._pieces) < _MOST_REMEMBERED_PIECES:
                self._pieces[piece] = ids
        return ids
