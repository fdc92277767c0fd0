"""From a row to the documents that it is trained on as: first their text, then their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from ft_models.text import ChatError, Encoded, Rendered
from ft_recipes.data.columns import Layout
from ft_recipes.data.config import DatasetConfig
from ft_recipes.data.encoding import Encoding
from ft_recipes.data.formats import Continuation, Conversation, read_row
from ft_recipes.data.image_files import ImageFile, ImageReader
from ft_recipes.data.images import ImageWriter, refuse_images
from ft_recipes.data.pairs import read_pair
from ft_recipes.data.records import BadRow, Record, printable
from ft_recipes.data.store import Kind, PlacedImage

_EMPTY_ANSWER = "the answer is empty, which teaches the model to say nothing. Fill it in or remove the row."
_EMPTY_PROMPT = "the prompt is empty. Fill it in or remove the row, unless that is meant."
_NO_PROMPT = (
    "there is no prompt column, so the words that chosen and rejected both start with are the prompt. They "
    "are trained on as plain text, without the chat template."
)


class Document(NamedTuple):
    rendered: Rendered
    kind: Kind
    images: Sequence[ImageFile] = ()


class Renderer:
    def __init__(self, config: DatasetConfig, encoding: Encoding, images: ImageReader) -> None:
        self._train_on_input, self._system_prompt = config.train_on_input, config.system_prompt
        self._tokenizer, self._pairs, image_tokens = encoding
        self._image_reader = images
        self._image_writer = ImageWriter(image_tokens, self._tokenizer) if image_tokens else None

    def render(self, record: Record, layout: Layout, source: int) -> list[Document]:
        """One document, or two for a pair. Raises BadRow."""
        assert not isinstance(record.values, BadRow)
        rows: Sequence[Conversation | Continuation | str]
        if self._pairs:
            rows = read_pair(record.values, layout)
        else:
            rows = [read_row(record.values, layout, train_on_input=self._train_on_input)]
        documents = []
        for row in rows:
            if self._system_prompt and not isinstance(row, Conversation):
                raise BadRow("it is plain text, which has no turns. Remove system_prompt.")
            if isinstance(row, Conversation):
                document = self._conversation(row, layout, source)
            elif isinstance(row, Continuation):
                document = self._continuation(row)
            elif row.strip():
                kind = Kind.WHOLE_FILE if record.whole_file else Kind.TEXT
                document = Document(self._tokenizer.render_text(row), kind)
            else:
                raise BadRow("the text is empty. Fill it in or remove the row.", layout.columns["text"])
            _check_encodable(document.rendered.text)
            if self._image_writer:
                self._image_writer.check(document.rendered.text, document.images)
            documents.append(document)
        return documents

    def encode(self, documents: Sequence[Document]) -> list[tuple[Encoded, Kind, Sequence[PlacedImage]]]:
        finished: list[tuple[Encoded, Kind, Sequence[PlacedImage]]] = []
        batch = self._tokenizer.encode_rendered([document.rendered for document in documents])
        for encoded, document in zip(batch, documents, strict=True):
            if self._image_writer and document.images:
                expanded, placed = self._image_writer.expand(encoded, document.images)
                finished.append((expanded, document.kind, placed))
            else:
                finished.append((encoded, document.kind, ()))
        return finished

    def _conversation(self, row: Conversation, layout: Layout, source: int) -> Document:
        if self._system_prompt:
            rest = row.messages[row.messages[0]["role"] == "system" :]
            row = row._replace(messages=[{"role": "system", "content": self._system_prompt}, *rest])
        messages, files = row.messages, []
        if self._image_writer:
            messages, images = self._image_writer.place(row)
            files = [self._image_reader.read(image, source) for image in images]
        else:
            refuse_images(row)
        try:
            rendered = self._tokenizer.render_chat(messages, row.tools, train_on_input=self._train_on_input)
        except ChatError as error:
            raise BadRow(printable(str(error)), layout.columns.get("messages")) from error
        silent = {m["role"] for m in messages if not m["content"].strip() and "tool_calls" not in m}
        notes = [
            note for role, note in (("assistant", _EMPTY_ANSWER), ("user", _EMPTY_PROMPT)) if role in silent
        ]
        return Document(rendered._replace(notes=(*notes, *rendered.notes)), Kind.CONVERSATION, files)

    def _continuation(self, row: Continuation) -> Document:
        whole = self._tokenizer.render_text(row.text)
        answer = whole._replace(targets=[(row.start, len(whole.text))], notes=(_NO_PROMPT, *whole.notes))
        return Document(answer, Kind.CONVERSATION)


def _check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = printable(text[error.start])
        raise BadRow(
            f"it holds {half}, which is half of a character, often a cut emoji. Remove it."
        ) from None
