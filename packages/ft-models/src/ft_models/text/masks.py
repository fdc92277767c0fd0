"""From ranges of characters to a mask over tokens.

A text is tokenised whole, as a prompt is at inference. tokenizers 1.0 gives no offsets, so a position is found
by tokenising the text that leads up to it from the nearest special token.
"""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from ft_models.text.rendered import Encoded, Rendered
from ft_models.text.vocabulary import Vocabulary, shared_length

_LONGEST_REMEMBERED_PIECE = 64
_MOST_REMEMBERED_PIECES = 1000


class Masker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._is_special = np.zeros(vocabulary.size, dtype=bool)
        self._is_special[list(vocabulary.special.values())] = True
        self._pieces: dict[str, list[int]] = {}

    def encode(self, rendered: Rendered, text_ids: list[int]) -> Encoded:
        """A target is each token that overlaps a target range, except the first, which nothing predicts."""
        ids = np.array(text_ids, dtype=np.int32)
        mask = self._mask(rendered, ids)
        if mask is None:
            ids, mask = self._prompt_apart(rendered)
        if first := rendered.first_ids:
            ids = np.concatenate([np.array(first, dtype=np.int32), ids])
            mask = np.concatenate([np.zeros(len(first), dtype=bool), mask])
        mask[:1] = False
        return Encoded(ids, mask)

    def _mask(self, rendered: Rendered, ids: NDArray[np.int32]) -> NDArray[np.bool_] | None:
        """None if the last turn's first characters have merged with its prompt's last token."""
        text = rendered.text
        if rendered.targets == [(0, len(text))] and not rendered.prompt_length:
            return np.ones(len(ids), dtype=bool)
        characters, tokens = self._anchors(text, ids)

        def leading_up_to(position: int) -> tuple[str, int]:
            anchor = max(bisect_left(characters, position) - 1, 0)
            return text[characters[anchor] : position], tokens[anchor]

        def locate(position: int) -> tuple[int, bool]:
            piece, first = leading_up_to(position)
            count, exact = self._tokens_within(piece, ids[first:])
            return first + count, exact

        piece, first = leading_up_to(rendered.prompt_length)
        alone = self._encode(piece)
        if ids[first : first + len(alone)].tolist() != alone:
            return None
        mask = np.zeros(len(ids), dtype=bool)
        for start, end in rendered.targets:
            last, exact = locate(end)
            mask[locate(start)[0] : last if exact else last + 1] = True
        return mask

    def _prompt_apart(self, rendered: Rendered) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        text, length = rendered.text, rendered.prompt_length
        before = [(start, min(end, length)) for start, end in rendered.targets if start < length]
        prompt = np.array(self._vocabulary.encode(text[:length]), dtype=np.int32)
        mask = self._mask(Rendered(text[:length], before), prompt)
        assert mask is not None
        turn = self._vocabulary.encode_continuation(text[length : rendered.targets[-1][1]])
        return np.append(prompt, np.array(turn, dtype=np.int32)), np.append(
            mask, np.ones(len(turn), dtype=bool)
        )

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
