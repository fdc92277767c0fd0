"""`ft generate` and `ft chat`. torch is imported only once one of them runs."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ft_cli import options
from ft_cli.reply_view import show_replies
from ft_cli.result_commands import DTYPES, base_option, find
from ft_cli.terminal import err, out, plain
from ft_recipes import InputError, user_path
from ft_recipes.settings import yaml_text

if TYPE_CHECKING:
    from ft_recipes.inference import Dialogue, Reply, Sampling, Speaker
    from ft_recipes.results import Result

_SPEAKING = [
    click.argument("target", metavar="RUN_OR_MODEL"),
    click.option("--system", metavar="TEXT", help="A system message; '' for none.  [default: the run's]"),
    click.option("--compare", is_flag=True, help="Show the base model's reply beside the tuned one's."),
    click.option("--tools", metavar="FILE", help="JSON definitions of the tools that the model may call."),
    click.option(
        "--chat-template-kwargs",
        metavar="JSON",
        help="""Arguments for the chat template, such as '{"enable_thinking": false}'.""",
    ),
    click.option(
        "--max-new-tokens",
        type=click.IntRange(1),
        help="[default: 512, and 2048 more if the model may think]",
    ),
    click.option(
        "--temperature", type=click.FloatRange(0), help="0 takes the likeliest token.  [default: 0]"
    ),
    click.option("--top-k", type=click.IntRange(1), help="Draw from this many tokens."),
    click.option(
        "--top-p", type=click.FloatRange(0, 1, min_open=True), help="Draw from this much probability."
    ),
    click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="Makes drawing repeatable."),
    click.option("--device", default="auto", show_default=True),
    click.option("--dtype", type=DTYPES, default="auto", help="Of the weights; auto follows the run."),
    click.option(
        "--compute-dtype",
        type=click.Choice([*DTYPES.choices, "int16"]),
        default="auto",
        help="auto follows the run; fp32 is exact.",
    ),
    base_option,
]


def speaks(command: options.Command) -> options.Command:
    for decorate in reversed(_SPEAKING):
        decorate(command)
    return command


def prepare(
    target: str,
    compare: bool,
    base: str | None,
    tools: str | None,
    chat_template_kwargs: str | None,
    device: str,
    dtype: str,
    compute_dtype: str,
    temperature: float | None,
    chat_template: str | None = None,
    **drawing: Any,
) -> tuple[dict[str, "Speaker"], "Sampling"]:
    narrowed = drawing["top_k"] is not None or drawing["top_p"] is not None
    if temperature == 0 and narrowed:
        raise InputError("--top-k and --top-p have no effect at --temperature 0. Raise it, or remove them.")
    if not math.isfinite((temperature or 0) + (drawing["top_p"] or 0)):
        raise InputError("--temperature and --top-p must be finite numbers.")
    kwargs = template_kwargs(chat_template_kwargs)
    from ft_recipes.inference import Sampling, Speaker, read_tools_file

    definitions = [] if tools is None else read_tools_file(user_path(tools))
    result = find(target, base, compared=compare).prompted_with(kwargs, chat_template)
    results = {"base": result.untuned(kwargs), "tuned": result} if compare else {"tuned": result}
    speakers = {
        title: Speaker(each, tools=definitions, device=device, dtype=dtype, compute_dtype=compute_dtype)
        for title, each in results.items()
    }
    for speaker in speakers.values() if definitions else ():
        if not speaker.shows_tools():
            raise InputError(
                f"The chat template of {speaker.result.model} leaves tool definitions out, so the model would "
                "never see them. Remove --tools, and describe them in --system."
            )
    return speakers, Sampling(temperature=float(narrowed) if temperature is None else temperature, **drawing)


def template_kwargs(text: str | None) -> dict[str, Any]:
    # As YAML, which reads JSON, and the config's own {enable_thinking: false} too.
    kwargs = {} if text is None else yaml_text.parse(text, "--chat-template-kwargs")
    if not isinstance(kwargs, dict) or not all(isinstance(name, str) for name in kwargs):
        raise InputError(
            """--chat-template-kwargs is not an object. Write it as '{"enable_thinking": false}'."""
        )
    return kwargs


def _system(given: str | None, result: "Result") -> str | None:
    if given is None and result.system_prompt:
        err.print("The system message is the run's dataset.system_prompt; see --system.", style="dim")
        return result.system_prompt
    return given


@click.command()
@speaks
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue PROMPT as plain text, with no chat template.")
@click.option("--image", multiple=True, metavar="FILE", help="For a vision model; may be repeated.")
@options.as_json
def generate(
    prompt: str, system: str | None, raw: bool, image: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Answer PROMPT with a run's result, an adapter or a model. `-` reads the prompt from stdin."""
    for_chats = any(
        value is not None for value in (system, settings["tools"], settings["chat_template_kwargs"])
    )
    if raw and (for_chats or image):
        raise InputError(
            "--raw leaves no place for --system, --tools, --chat-template-kwargs or --image. Keep one of them."
        )
    speakers, sampling = prepare(**settings)
    from ft_recipes.inference import Dialogue

    if prompt == "-":
        prompt = (
            sys.stdin.buffer.read()
            .decode("utf-8-sig", "surrogateescape")
            .removesuffix("\n")
            .removesuffix("\r")
        )
    result = speakers["tuned"].result
    raw = raw or not (for_chats or result.chats)
    system = None if raw else _system(system, result)
    messages, images = Dialogue.opening(system).with_question(prompt).messages, list(map(user_path, image))

    def encode(speaker: "Speaker") -> list[int]:
        if images:
            return speaker.image_prompt(messages, images)
        return speaker.text_prompt(prompt) if raw else speaker.chat_prompt(messages)

    prompts = {title: encode(speaker) for title, speaker in speakers.items()}
    replies = {title: speakers[title].reply(ids, sampling, images) for title, ids in prompts.items()}
    if not as_json:
        show_replies(replies)
        return
    found = {title: _described(reply) for title, reply in replies.items()}
    click.echo(json.dumps(found.pop("tuned") | found))


def _described(reply: "Reply") -> dict[str, Any]:
    text, message = "".join(reply), reply.message()
    return {
        "text": text,
        "reasoning": message.get("reasoning_content"),
        "answer": message["content"],
        "tool_calls": message.get("tool_calls", []),
        "ids": reply.ids,
        "prompt_ids": reply.prompt,
        "cut": reply.cut,
    }


@click.command()
@speaks
def chat(system: str | None, **settings: Any) -> None:
    """Talk to a run's result, an adapter or a model.

    /tool RESULT answers a tool call, /reset forgets the conversation, and /exit or Ctrl-D ends it.
    """
    speakers, sampling = prepare(**settings)
    from ft_recipes.inference import Dialogue

    opening = Dialogue.opening(_system(system, speakers["tuned"].result))
    if not speakers["tuned"].result.chats:
        err.print(
            "Warning: this model has no chat template, so it may never have learnt to chat.", style="yellow"
        )
    for speaker in speakers.values():
        speaker.chat_prompt(opening.with_question("Hello").messages)
        speaker.load()
    # Each model goes on from its own replies.
    dialogues = dict.fromkeys(speakers, opening)
    for line in _lines():
        if line.strip() == "/reset":
            dialogues = dict.fromkeys(speakers, opening)
            continue
        try:
            told = _told(dialogues, line)
            replies = {
                title: speakers[title].reply(
                    speakers[title].chat_prompt(dialogue.messages, room=sampling.max_new_tokens), sampling
                )
                for title, dialogue in told.items()
                if not dialogue.open_calls
            }
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            err.print(f"Error: {plain(error)}", style="red")
            continue
        with contextlib.suppress(KeyboardInterrupt) if sys.stdin.isatty() else contextlib.nullcontext():
            show_replies(replies, titled=len(speakers) > 1)
        dialogues |= told | {title: told[title].with_reply(reply) for title, reply in replies.items()}
        for name in dict.fromkeys(
            each.open_calls[0]["function"]["name"] for each in dialogues.values() if each.open_calls
        ):
            err.print(plain(f"The model calls {name}. Answer with /tool RESULT."), style="dim")


def _told(dialogues: dict[str, "Dialogue"], line: str) -> dict[str, "Dialogue"]:
    """The dialogues that the line adds to. A result goes to the models that wait for one."""
    command, _, result = line.lstrip().partition(" ")
    if command != "/tool":
        return {title: dialogue.with_question(line) for title, dialogue in dialogues.items()}
    if not all(each.messages and each.messages[-1]["role"] != "system" for each in dialogues.values()):
        raise InputError("/tool answers a tool call, and the model has made none. Ask it something first.")
    waiting = {title: dialogue for title, dialogue in dialogues.items() if dialogue.open_calls}
    if not waiting:
        err.print("No tool call could be read in the last reply, so it stays as it was written.", style="dim")
    return {title: dialogue.with_result(result) for title, dialogue in (waiting or dialogues).items()}


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and a history)
        err.print(
            "/reset forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D ends.", style="dim"
        )
    while True:
        try:
            line = input("> " if typed and out.is_terminal else "").removesuffix("\r")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise InputError("The input is not valid Unicode. Save it as UTF-8.") from None
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line


COMMANDS = (generate, chat)
