"""A model's tokenizer together with its chat template."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ft_models.errors import ModelError
from ft_models.text import files
from ft_models.text.additions import add_tokens
from ft_models.text.masks import Masker
from ft_models.text.model_file import convert_model_file
from ft_models.text.named_templates import check_tokens, chosen_templates
from ft_models.text.template import ChatTemplate, Message, default_template
from ft_models.text.turns import SPECIAL_TEXT, TEXT_TERMINATOR, Rendered, TurnFinder
from ft_models.text.vocabulary import Vocabulary


class Encoded(NamedTuple):
    """Token ids, and for each whether it is a target. The first never is."""

    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]


class Tokenizer:
    """Made by `load_tokenizer`.

    Messages have a `role` and a string `content`. An assistant's may also have `tool_calls`, each
    `{"type": "function", "function": {"name": ..., "arguments": {...}}}`, and `weight: 0` to be no target.
    A message with images has `image_token`: the model's token for one, which `content` holds for each.
    """

    def __init__(
        self, folder: Path, *, chat_template: str | Path | None = None, added_tokens: Sequence[str] = ()
    ) -> None:
        self._settings = files.read_settings(folder)
        vocabulary, own_names = _read_vocabulary(folder, self._settings)
        self._start_ids = vocabulary.start_of_text()
        self._start_of_text = vocabulary.decode(self._start_ids)
        if chat_template is None:
            templates = files.read_templates(folder, self._settings)
        else:
            templates = chosen_templates(chat_template, self._start_of_text)
        self._templates = templates or {"default": default_template(self._start_of_text)}
        self.has_chat_template = bool(templates)
        """False for a base model, whose conversations get a plain default template."""
        vocabulary, self.added_tokens = add_tokens(vocabulary, added_tokens, self._templates.values())
        """For the id of each token given to `load_tokenizer`, the ids that spelt it before."""
        self._vocabulary = vocabulary
        if chat_template is not None:
            check_tokens(chat_template, vocabulary)

        self._names = files.token_names(self._settings)
        for name in ("bos_token", "eos_token", "unk_token"):
            declared = filter(None, map(vocabulary.token_of, files.declared_ids(folder, f"{name}_id")))
            if name not in self._settings and (token := next(declared, own_names.get(name))):
                self._names[name] = self._settings[name] = token
        stops = [self._names.get("eos_token")]
        stops += map(vocabulary.token_of, files.declared_ids(folder, "eos_token_id"))
        self._stop_tokens = [token for token in stops if token and vocabulary.id_of(token) is not None]
        if not self._stop_tokens:
            raise ModelError(
                f"{folder} names no end-of-text token that its tokenizer has, so the model could not learn "
                "to stop. Set eos_token in its tokenizer_config.json."
            )
        if "eos_token" not in self._names:
            self._names["eos_token"] = self._settings["eos_token"] = self._stop_tokens[0]
        self._turns = TurnFinder(ChatTemplate(self._templates, self._names), vocabulary, self._stop_tokens)
        self._masker = Masker(vocabulary)

    @property
    def vocab_size(self) -> int:
        """The highest id plus one."""
        return self._vocabulary.size

    @property
    def bos_id(self) -> int | None:
        return self._vocabulary.id_of(self._names["bos_token"]) if "bos_token" in self._names else None

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a text or an assistant's turn."""
        ids = map(self._vocabulary.id_of, self._turns.terminators)
        return frozenset(index for index in ids if index is not None)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that could change ids or masks, this code included."""
        digest = hashlib.sha256(self._vocabulary.definition)
        settings = [self._templates, self._names, self._stop_tokens, tokenizers.__version__]
        digest.update(json.dumps(settings).encode())
        for source in sorted(Path(__file__).parent.glob("*.py")):
            digest.update(source.read_bytes())
        return digest.hexdigest()

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added."""
        return self._vocabulary.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self._vocabulary.decode(ids)

    def encode_prompt(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> list[int]:
        """The ids from which the assistant's next turn is generated. Raises ChatError."""
        return self.encode(self.render_prompt(messages, tools))

    def render_prompt(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> str:
        """The text of those ids. Raises ChatError."""
        return self._turns.prompt(messages, tools)

    def render_chat(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), *, train_on_input: bool = False
    ) -> Rendered:
        """Apply the chat template. Raises ChatError where it refuses, or leaves out, part of the chat."""
        return self._turns.render(messages, tools, train_on_input)

    def render_text(self, text: str) -> Rendered:
        """Put a document between its start and end tokens, unless it has them. All of it is a target."""
        # As ids, not as text: SentencePiece treats a text's first word differently from one after a token.
        first_ids = () if text.startswith(self._start_of_text) else self._start_ids
        body = text.removeprefix(self._start_of_text).rstrip()
        own_end = next((token for token in self._stop_tokens if body.endswith(token)), "")
        notes = [SPECIAL_TEXT] if self._vocabulary.special_pattern.search(body.removesuffix(own_end)) else []
        if not own_end:
            text += self._stop_tokens[0]
            if not self._vocabulary.ends_with_token(text, len(text), self._stop_tokens[0]):
                notes.append(TEXT_TERMINATOR)
        return Rendered(text, [(0, len(text))], tuple(notes), first_ids=first_ids)

    def encode_rendered(self, batch: Sequence[Rendered]) -> list[Encoded]:
        """Tokenise a batch on all cores."""
        encoded = []
        all_ids = self._vocabulary.encode_batch([rendered.text for rendered in batch])
        for rendered, id_list in zip(batch, all_ids, strict=True):
            ids = np.array([*rendered.first_ids, *id_list], dtype=np.int32)
            encoded.append(Encoded(ids, self._masker.mask(rendered, ids)))
        return encoded

    def save(self, folder: Path) -> None:
        """Write the tokenizer and the chat template in use, for transformers and vLLM to load."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._vocabulary.definition)
        files.write_settings(folder, self._settings, self._templates)


def load_tokenizer(
    folder: Path, *, chat_template: str | Path | None = None, added_tokens: Sequence[str] = ()
) -> Tokenizer:
    """Load a model's tokenizer.json, or else its tokenizer.model, and its chat template. Raises ModelError.

    `chat_template` is one of `TEMPLATE_NAMES` or a file, to use in place of the model's own.
    `added_tokens` take the next free ids; one that the vocabulary has already keeps its id.
    """
    return Tokenizer(Path(folder), chat_template=chat_template, added_tokens=added_tokens)


def _read_vocabulary(folder: Path, settings: Mapping[str, Any]) -> tuple[Vocabulary, dict[str, str]]:
    if (path := folder / "tokenizer.json").is_file():
        return Vocabulary(path), {}
    if (path := folder / "tokenizer.model").is_file():
        definition, names = convert_model_file(path, settings)
        return Vocabulary(path, definition), names
    raise ModelError(
        f"{folder} has no tokenizer.json or tokenizer.model. Load its tokenizer in transformers and call "
        "`save_pretrained` on that folder, or name a model that has one."
    )
