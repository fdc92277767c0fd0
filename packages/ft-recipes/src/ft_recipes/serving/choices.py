"""An answer as one of OpenAI's `choices`, whole or in the pieces of a stream."""

import json
import secrets
from typing import Any, NamedTuple

import ft_models
from ft_recipes.data.messages import Message
from ft_recipes.serving.reply_reader import ReplyReader
from ft_recipes.serving.worker import Progress

# JSON has no infinity, and OpenAI writes this in its place.
_IMPOSSIBLE = -9999.0


class _Token(NamedTuple):
    text: str
    log_prob: float


class Choice:
    def __init__(self, tokenizer: ft_models.Tokenizer, *, log_probs: bool) -> None:
        self._tokenizer, self._wants_log_probs, self._tokens_sent = tokenizer, log_probs, 0

    def opening(self) -> dict[str, Any] | None:
        """The piece that comes before any token."""
        return None

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        """What is new since the last piece, if anything is."""
        raise NotImplementedError

    def whole(self, progress: Progress) -> dict[str, Any]:
        raise NotImplementedError

    def _new_tokens(self, progress: Progress) -> list[tuple[_Token, list[_Token]]]:
        """Each with the likeliest at its place. The token that ends a turn is no part of the text."""
        generation, end = progress.generation, progress.tokens
        end -= generation.ids[end - 1] in generation.request.stop_ids
        places, self._tokens_sent = range(self._tokens_sent, end), end
        # SentencePiece drops the space that a text starts with, so each token is spelt after another.
        before = self._tokenizer.encode("a")
        skipped = len(self._tokenizer.decode(before))

        def spelt(token: int, log_prob: float) -> _Token:
            is_known = token < self._tokenizer.vocab_size
            text = self._tokenizer.decode([*before, token])[skipped:] if is_known else ""
            return _Token(text, max(log_prob, _IMPOSSIBLE))

        top = generation.top_log_probs
        return [
            (
                spelt(generation.ids[place], generation.log_probs[place]),
                [spelt(*each) for each in top[place]] if top else [],
            )
            for place in places
        ]


class TextChoice(Choice):
    _sent = _offset = 0

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        return self.whole(progress) if progress.finish_reason or len(progress.text) > self._sent else None

    def whole(self, progress: Progress) -> dict[str, Any]:
        text, self._sent = progress.text[self._sent :], len(progress.text)
        return {"text": text, "logprobs": self._log_probs(progress), "finish_reason": progress.finish_reason}

    def _log_probs(self, progress: Progress) -> dict[str, Any] | None:
        if not self._wants_log_probs:
            return None
        tokens, offsets = self._new_tokens(progress), []
        for own, _ in tokens:
            offsets.append(self._offset)
            self._offset += len(own.text)
        return {
            "tokens": [own.text for own, _ in tokens],
            "token_logprobs": [own.log_prob for own, _ in tokens],
            "top_logprobs": [dict([*top, own]) for own, top in tokens],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    def __init__(self, tokenizer: ft_models.Tokenizer, reader: ReplyReader, *, log_probs: bool) -> None:
        super().__init__(tokenizer, log_probs=log_probs)
        self._reader, self._sent = reader, {"reasoning_content": "", "content": ""}

    def opening(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        read = self._reader.whole if progress.finish_reason else self._reader.certain
        message: Message = read(progress.text)
        delta: dict[str, Any] = {}
        for part, sent in self._sent.items():
            if new := message.get(part, "")[len(sent) :]:
                delta[part], self._sent[part] = new, sent + new
        if calls := _calls(message):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        return {"delta": delta} | self._rest(progress, message) if delta or progress.finish_reason else None

    def whole(self, progress: Progress) -> dict[str, Any]:
        message = self._reader.whole(progress.text)
        if calls := _calls(message):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message} | self._rest(progress, message)

    def _rest(self, progress: Progress, message: Message) -> dict[str, Any]:
        calls = progress.finish_reason == "stop" and "tool_calls" in message
        log_probs = None
        if self._wants_log_probs:
            tokens = self._new_tokens(progress)
            log_probs = {
                "content": [_entry(own) | {"top_logprobs": [*map(_entry, top)]} for own, top in tokens]
            }
        return {"logprobs": log_probs, "finish_reason": "tool_calls" if calls else progress.finish_reason}


def _entry(token: _Token) -> dict[str, Any]:
    is_whole = "\ufffd" not in token.text
    return {
        "token": token.text,
        "logprob": token.log_prob,
        "bytes": list(token.text.encode()) if is_whole else None,
    }


def _calls(message: Message) -> list[dict[str, Any]]:
    return [
        {
            # Mistral's templates insist on nine letters or digits.
            "id": secrets.token_hex(5)[:9],
            "type": "function",
            "function": {
                "name": each["name"],
                "arguments": json.dumps(each["arguments"], ensure_ascii=False),
            },
        }
        for each in (call["function"] for call in message.get("tool_calls", ()))
    ]
