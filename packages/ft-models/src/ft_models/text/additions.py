"""Tokens that a user adds to a vocabulary."""

import json
from collections.abc import Iterable, Sequence

from ft_models.errors import ModelError
from ft_models.text.definition import added_token
from ft_models.text.vocabulary import Vocabulary


def add_tokens(
    vocabulary: Vocabulary, tokens: Sequence[str], templates: Iterable[str]
) -> tuple[Vocabulary, dict[int, tuple[int, ...]]]:
    """Returns the larger vocabulary and, by id, the ids that spelt each of `tokens` before."""
    _check(tokens, vocabulary)
    sources = "\n".join(templates)
    entries, spellings, next_id = [], {}, vocabulary.size
    for token in tokens:
        index = vocabulary.id_of(token)
        if index is None:
            index, next_id = next_id, next_id + 1
            spellings[index] = tuple(vocabulary.encode(token))
        else:
            spellings[index] = (index,)
        if token not in vocabulary.added:
            # Servers strip special tokens from answers, which is right only for a template's own.
            entries.append(added_token(index, token, {"special": token in sources}))
    if not entries:
        return vocabulary, spellings

    definition = json.loads(vocabulary.definition)
    definition["added_tokens"] = [*(definition.get("added_tokens") or []), *entries]
    larger = Vocabulary(vocabulary.path, json.dumps(definition, ensure_ascii=False).encode())
    for entry in entries:
        if larger.encode(entry["content"]) != [entry["id"]] or not spellings[entry["id"]]:
            raise _refused(
                entry["content"], "this tokenizer does not read as one token with the next free id"
            )
    return larger, spellings


def _check(tokens: Sequence[str], vocabulary: Vocabulary) -> None:
    if isinstance(tokens, str):
        raise ModelError(f"added_tokens is the text {tokens!r}. Write a list, as in [{tokens!r}].")
    seen = set()
    for token in tokens:
        if token in seen:
            raise _refused(token, "is listed twice")
        seen.add(token)
        if not token.strip() or token.encode(errors="ignore").decode() != token:
            raise _refused(token, "is blank or holds half of a character")
        index = vocabulary.id_of(token)
        # Vocabularies spell bytes and spaces with letters of their own, such as Ġ and é.
        if index is not None and token not in vocabulary.added and vocabulary.decode([index]) != token:
            raise _refused(token, "is how the vocabulary spells another text")


def _refused(token: str, reason: str) -> ModelError:
    return ModelError(f"added_tokens has {token!r}, which {reason}. Change or remove it.")
