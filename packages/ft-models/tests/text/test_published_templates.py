"""Under every published template, each turn is trained once, after the ids that transformers prompts it with."""

import json
import re
from datetime import datetime
from itertools import groupby, pairwise
from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from ft_models.text import ChatError, load_tokenizer

BERTH = {
    "type": "function",
    "function": {
        "name": "berth",
        "description": "Finds a free berth",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}},
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "berth", "arguments": {"port": "Mallaig"}},
}


def user(content):
    return {"role": "user", "content": content}


def answer(content, reasoning=None, **more):
    return {
        "role": "assistant",
        "content": content,
        **({"reasoning_content": reasoning} if reasoning else {}),
        **more,
    }


RESULT = {"role": "tool", "content": "Pontoon C", "tool_call_id": "abcdefghi"}
CHATS = {
    "one turn": [user("Ask1"), answer("Reply1")],
    "several turns": [
        user("Ask1"),
        answer("Reply1"),
        user("Ask2"),
        answer("Reply2"),
        user("Ask3"),
        answer("Reply3"),
    ],
    "reasoning": [user("Ask1"), answer("Reply1", "Ponder1")],
    "reasoning in each turn": [
        user("Ask1"),
        answer("Reply1", "Ponder1"),
        user("Ask2"),
        answer("Reply2", "Ponder2"),
    ],
    "a last call": [user("Ask1"), answer("", tool_calls=[CALL])],
    "a call": [user("Ask1"), answer("", tool_calls=[CALL]), RESULT, answer("Reply1")],
    "words beside a call": [user("Ask1"), answer("Reply1", tool_calls=[CALL]), RESULT, answer("Reply2")],
    "reasoning before a call": [
        user("Ask1"),
        answer("", "Ponder1", tool_calls=[CALL]),
        RESULT,
        answer("Reply1", "Ponder2"),
    ],
}
SAID = re.compile(r"Reply\d|Ponder\d|Mallaig|Pontoon|Ask\d")


@pytest.fixture(autouse=True)
def _fixed_date(monkeypatch):
    """transformers would write today's date where ft writes a fixed one."""
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2024, 7, 26)))


class Reference:
    """transformers' rendering, with the messages in the first shape in which it shows what they say."""

    def __init__(self, folder):
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def text(self, messages, tools, kwargs, prompt):
        texts, failure = [], None
        for parts, as_text, null in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)]:
            shaped = [self._shaped(message, parts, as_text, null) for message in messages]
            try:
                texts.append(
                    self.tokenizer.apply_chat_template(
                        shaped, tools, add_generation_prompt=prompt, tokenize=False, **kwargs
                    )
                )
            except Exception as error:
                failure = failure or error
        if not texts:
            raise failure
        return max(texts, key=lambda text: ("'port'" not in text, len(set(SAID.findall(text)))))

    @staticmethod
    def _shaped(message, parts, as_text, null):
        message = dict(message)
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if message.get("tool_calls") and as_text:
            function = CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}
            message["tool_calls"] = [CALL | {"function": function}]
        if parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message | ({"content": None} if null and not message["content"] else {})


def trained_turns(tokenizer, rendered):
    """For each run of targets, the ids before it and its own."""
    for ids, mask in tokenizer.encode_rendered([rendered]):
        start = 0
        for is_target, run in groupby(mask.tolist()):
            end = start + len(list(run))
            if is_target:
                yield ids[:start].tolist(), ids[start:end].tolist()
            start = end


def words(message):
    return SAID.findall(
        json.dumps([message.get("reasoning_content"), message["content"], message.get("tool_calls")])
    )


def assert_the_cause_is_true(error, reference, messages, tools):
    try:
        texts = [
            reference.text(messages[: index + 1], tools, {}, prompt=message["role"] != "assistant")
            for index, message in enumerate(messages)
        ]
    except Exception:
        assert "refuses" in str(error) or "leaves out" in str(error)
        return
    lost = {
        word
        for message, text in zip(messages, texts, strict=True)
        for word in words(message)
        if word not in text
    }
    lost |= {"definitions"} if "Finds a free berth" not in texts[0] else set()
    causes = {
        "definitions": "tool definitions",
        "Mallaig": "tool call",
        "Pontoon": "(tool)",
        "Reply1": "(assistant)",
    }
    assert any(causes.get(word, "reasoning") in str(error) for word in lost), (error, lost)


def test_each_turn_follows_its_prompt_or_the_row_is_refused_with_the_true_cause(
    template_name, template_tokenizer, record_property
):
    folder = template_tokenizer(template_name)
    tokenizer, reference = load_tokenizer(folder), Reference(folder)
    stops = set(json.loads((folder / "generation_config.json").read_text())["eos_token_id"])
    assert tokenizer.stop_ids == stops
    for kind, messages in CHATS.items():
        tools = [BERTH] if "call" in kind else None
        try:
            rendered = tokenizer.render_chat(messages, tools or ())
        except ChatError as error:
            assert tools, f"{kind}: {error}"
            assert_the_cause_is_true(error, reference, messages, tools)
            record_property("refused", kind)
            continue

        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        turns = list(trained_turns(tokenizer, rendered))
        assert len(turns) == len(indices), kind
        kwargs = rendered.template_kwargs
        for index, (before, target) in zip(indices, turns, strict=True):
            prompt, text = (
                reference.text(messages[:index], tools, kwargs, prompt=True),
                tokenizer.decode(target),
            )
            assert before == reference.tokenizer.encode(prompt, add_special_tokens=False), (kind, index)
            assert sorted(SAID.findall(text)) == sorted(words(messages[index])), (kind, text)
            assert [token in stops for token in target] == [False] * (len(target) - 1) + [True], (kind, text)

            turn = prompt[prompt.rindex("Pontoon" if messages[index - 1] == RESULT else "Ask") :] + text
            assert turn.count("<think>") <= turn.count("</think>") <= 1, (kind, turn)
            own = reference.text(messages[: index + 1], tools, kwargs, prompt=False)
            if own.startswith(prompt) and all(word in own[len(prompt) :] for word in words(messages[index])):
                assert own.startswith(prompt + tokenizer.decode(target[:-1])), (kind, text)
            if "tool_calls" not in messages[index]:
                reply = tokenizer.read_reply(prompt, tokenizer.decode(target[:-1]))
                assert reply.get("reasoning_content") == messages[index].get("reasoning_content"), (
                    kind,
                    text,
                )
                # After a result, one template has the model open its own turn.
                content = reply["content"].removeprefix("<|turn>model").strip()
                assert content == messages[index]["content"], (kind, text)

        # It stays one example for as long as each prompt merely goes on from the turn before.
        rewrites = sum(
            following[: len(before + target)] != before + target
            for (before, target), (following, _) in pairwise(turns)
        )
        assert len(rendered.examples) == 1 + rewrites, kind


def test_reasoning_is_trained_alike_wherever_the_row_holds_it(template_name, template_tokenizer):
    tokenizer = load_tokenizer(template_tokenizer(template_name))
    expected = tokenizer.render_chat(CHATS["reasoning"])
    assert tokenizer.render_chat([user("Ask1"), answer("Reply1", thinking="Ponder1")]) == expected
    for inline in ("<think>\nPonder1\n</think>\n\nReply1", "Ponder1\n</think>\n\nReply1"):
        rendered = tokenizer.render_chat([user("Ask1"), answer(inline)])
        if tokenizer.knows_reasoning:
            assert list(trained_turns(tokenizer, rendered)) == list(trained_turns(tokenizer, expected))
        else:
            assert inline in rendered.text[slice(*rendered.targets[0])]


def test_a_separator_is_no_stop_token(template_tokenizer):
    tokenizer = load_tokenizer(template_tokenizer("gptoss"))
    assert {tokenizer.decode([stop]) for stop in tokenizer.stop_ids} == {"<|return|>", "<|call|>"}
