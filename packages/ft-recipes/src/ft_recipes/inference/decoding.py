"""Token ids to text as they arrive."""

from collections.abc import Iterable, Iterator, Sequence

import ft_models

_REPLACEMENT = "\ufffd"
# A character spans at most four tokens, so these hold at least one whole one.
_CONTEXT_TOKENS = 8


def decode_stream(
    tokenizer: ft_models.Tokenizer, ids: Iterable[int], after: Sequence[int] = ()
) -> Iterator[str]:
    """The text that `ids` add to the tokens `after`, in pieces that never end inside a character."""
    # A token's text depends on what is before it: SentencePiece drops the space that a text starts with.
    context = list(after[-_CONTEXT_TOKENS:])
    while context and tokenizer.decode(context).startswith(_REPLACEMENT):
        del context[0]
    waiting: list[int] = []

    def added() -> str:
        before, text = tokenizer.decode(context), tokenizer.decode(context + waiting)
        return text[len(before) :] if text.startswith(before) else tokenizer.decode(waiting)

    for token in ids:
        if token >= tokenizer.vocab_size:  # Embeddings are often padded beyond the vocabulary.
            continue
        waiting.append(token)
        if (piece := added()) and not piece.endswith(_REPLACEMENT):
            yield piece
            context, waiting = waiting, []
    if waiting and (piece := added()):
        yield piece


def decode_after(tokenizer: ft_models.Tokenizer, ids: Sequence[int], prompt: Sequence[int]) -> str:
    """An answer's text, without the token that ends it."""
    ends = bool(ids) and ids[-1] in tokenizer.stop_ids
    return "".join(decode_stream(tokenizer, ids[:-1] if ends else ids, prompt))
