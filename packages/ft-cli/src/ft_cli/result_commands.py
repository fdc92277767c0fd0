"""The commands for a finished run. torch is imported only once one of them runs."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from ft_cli import options
from ft_cli.reply_view import show_replies
from ft_cli.terminal import err, out, plain
from ft_recipes import InputError
from ft_recipes.paths import user_path

if TYPE_CHECKING:
    from ft_recipes.results.conversation import Sampling, Speaker
    from ft_recipes.results.result import Result

_base = click.option("--base", metavar="MODEL", help="The base model, if it is not where the run found it.")
_DTYPES = click.Choice(["auto", "bf16", "fp32"])
_SPEAKING = [
    click.argument("target", metavar="RUN_OR_MODEL"),
    click.option("--system", metavar="TEXT", help="A system message; '' for none.  [default: the run's]"),
    click.option("--compare", is_flag=True, help="Show the base model's reply beside the tuned one's."),
    click.option("--max-new-tokens", type=click.IntRange(1), default=512, show_default=True),
    click.option(
        "--temperature", type=click.FloatRange(0), help="0 takes the likeliest token.  [default: 0]"
    ),
    click.option("--top-k", type=click.IntRange(1), help="Draw from this many tokens."),
    click.option(
        "--top-p", type=click.FloatRange(0, 1, min_open=True), help="Draw from this much probability."
    ),
    click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="Makes drawing repeatable."),
    click.option("--device", default="auto", show_default=True),
    click.option("--dtype", type=_DTYPES, default="auto", help="Of the weights; auto follows the run."),
    click.option(
        "--compute-dtype", type=_DTYPES, default="auto", help="bf16 is faster on a CPU, and less exact."
    ),
    _base,
]


def _speaks(command: options.Command) -> options.Command:
    for decorate in reversed(_SPEAKING):
        decorate(command)
    return command


def _find(target: str, base: str | None, *, compared: bool = False) -> "Result":
    from ft_recipes.results.result import find_result

    result = find_result(target, base)
    if base and not (compared or result.adapter):
        raise InputError(f"--base has no effect here, since {target} is a whole model. Remove it.")
    return result


def _prepare(
    target: str,
    compare: bool,
    base: str | None,
    device: str,
    dtype: str,
    compute_dtype: str,
    temperature: float | None,
    **drawing: Any,
) -> tuple[dict[str, "Speaker"], "Sampling"]:
    narrowed = drawing["top_k"] is not None or drawing["top_p"] is not None
    if temperature == 0 and narrowed:
        raise InputError("--top-k and --top-p have no effect at --temperature 0. Raise it, or remove them.")
    if not math.isfinite((temperature or 0) + (drawing["top_p"] or 0)):
        raise InputError("--temperature and --top-p must be finite numbers.")
    from ft_recipes.results.conversation import Sampling, Speaker

    result = _find(target, base, compared=compare)
    results = {"base": result.untuned(), "tuned": result} if compare else {"tuned": result}
    speakers = {
        title: Speaker(each, device=device, dtype=dtype, compute_dtype=compute_dtype)
        for title, each in results.items()
    }
    return speakers, Sampling(temperature=float(narrowed) if temperature is None else temperature, **drawing)


def _system(given: str | None, result: "Result") -> str | None:
    if given is None and result.system_prompt:
        err.print("The system message is the run's dataset.system_prompt; see --system.", style="dim")
        return result.system_prompt
    return given


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


@click.command()
@_speaks
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue PROMPT as plain text, with no chat template.")
@click.option("--image", multiple=True, metavar="FILE", help="For a vision model; may be repeated.")
@options.as_json
def generate(
    prompt: str, system: str | None, raw: bool, image: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Answer PROMPT with a run's result, an adapter or a model. `-` reads the prompt from stdin."""
    if raw and (system is not None or image):
        raise InputError("--raw leaves no place for --system or --image. Keep one of them.")
    speakers, sampling = _prepare(**settings)
    if prompt == "-":
        prompt = (
            sys.stdin.buffer.read()
            .decode("utf-8-sig", "surrogateescape")
            .removesuffix("\n")
            .removesuffix("\r")
        )
    result = speakers["tuned"].result
    raw = raw or (system is None and not result.chats)
    system = None if raw else _system(system, result)
    messages, images = [*_opening(system), {"role": "user", "content": prompt}], list(map(user_path, image))

    def encode(speaker: "Speaker") -> list[int]:
        if images:
            return speaker.image_prompt(messages, images)
        return speaker.text_prompt(prompt) if raw else speaker.chat_prompt(messages)

    prompts = {title: encode(speaker) for title, speaker in speakers.items()}
    replies = {title: speakers[title].reply(ids, sampling, images) for title, ids in prompts.items()}
    if not as_json:
        show_replies(replies)
        return
    found = {
        title: {"text": "".join(reply), "ids": reply.ids, "prompt_ids": reply.prompt, "cut": reply.cut}
        for title, reply in replies.items()
    }
    click.echo(json.dumps(found.pop("tuned") | found))


@click.command()
@_speaks
def chat(system: str | None, **settings: Any) -> None:
    """Talk to a run's result, an adapter or a model. /reset forgets the conversation; /exit or Ctrl-D ends it."""
    speakers, sampling = _prepare(**settings)
    system = _system(system, speakers["tuned"].result)
    if not speakers["tuned"].result.chats:
        err.print(
            "Warning: this model has no chat template, so it may never have learnt to chat.", style="yellow"
        )
    for speaker in speakers.values():
        speaker.chat_prompt([*_opening(system), {"role": "user", "content": "Hello"}])
        speaker.load()
    # Each model goes on from its own replies.
    histories = {title: _opening(system) for title in speakers}
    for line in _lines():
        if line.strip() == "/reset":
            histories = {title: _opening(system) for title in speakers}
            continue
        asked = {title: [*history, {"role": "user", "content": line}] for title, history in histories.items()}
        try:
            replies = {
                title: speaker.reply(
                    speaker.chat_prompt(asked[title], room=sampling.max_new_tokens), sampling
                )
                for title, speaker in speakers.items()
            }
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            err.print(f"Error: {plain(error)}", style="red")
            continue
        with contextlib.suppress(KeyboardInterrupt) if sys.stdin.isatty() else contextlib.nullcontext():
            show_replies(replies)
        for title, reply in replies.items():
            histories[title] = [*asked[title], {"role": "assistant", "content": reply.text}]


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


@click.command("eval")
@click.argument("target", metavar="RUN_OR_MODEL")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@_base
@options.as_json
def evaluate(target: str, overrides: tuple[str, ...], base: str | None, as_json: bool) -> None:
    """Measure a run's result, an adapter or a model. With no keys, a run on its own held-out rows.

    \b
    ft eval runs/a dataset.path=test.jsonl      loss and perplexity
    ft eval runs/a exact_match=true limit=100   and generated answers
    ft eval runs/a tasks=hellaswag,arc_easy     lm-eval's tasks
    """
    from ft_recipes.results import evaluation

    config = evaluation.load_eval_config(overrides)
    # lm-eval and the tasks that it runs print to stdout.
    with contextlib.redirect_stdout(sys.stderr), _counting() as progress:
        figures = evaluation.evaluate(_find(target, base), config, progress)
    if as_json:
        click.echo(json.dumps(figures))
        return
    lines = []
    if "loss" in figures:
        counts = f"{figures['target_tokens']:,} target tokens in {figures['examples']:,} examples"
        lines += [("Loss", f"{figures['loss']:.4f} over {counts}")]
        lines += [("Perplexity", f"{figures['perplexity'] or math.inf:,.3f}")]
    if "exact_match" in figures:
        lines += [("Exact match", f"{figures['exact_match']:.1%} of {len(figures['answers']):,} answers")]
    for task, metrics in figures.get("tasks", {}).items():
        lines += [(f"{task} {metric}", f"{value:.4f}") for metric, value in metrics.items()]
    width = max((len(label) for label, _ in lines), default=0)
    for label, text in lines:
        out.print(plain(f"{label:<{width}}  {text}"))


@contextlib.contextmanager
def _counting() -> Iterator[Callable[[str, int], None]]:
    status = err.status("")

    def show(what: str, done: int) -> None:
        if err.is_terminal:
            status.update(f"{what}: {done:,}")
            status.start()

    try:
        yield show
    finally:
        status.stop()


@click.command()
@click.argument("target", metavar="RUN")
@click.option("--format", "kind", type=click.Choice(["hf", "gguf"]), required=True)
@click.option("--output", metavar="PATH", required=True, help="A new folder; for gguf, also a new FILE.gguf.")
@click.option(
    "--quantize", type=click.Choice(["f16", "q8_0", "q4_0"], False), help="For gguf.  [default: f16]"
)
@click.option("--dtype", type=_DTYPES, default="auto", help="For hf; auto follows the run.")
@click.option(
    "--base-weights",
    type=click.Choice(["trained", "original"]),
    default="trained",
    show_default=True,
    help="For QLoRA: merge into the decoded NF4 base, or into the original one.",
)
@_base
def export(
    target: str, kind: str, output: str, quantize: str | None, dtype: str, base_weights: str, base: str | None
) -> None:
    """Write a run's result as one model: hf for transformers and vLLM, gguf for llama.cpp and Ollama."""
    if kind == "hf" and quantize is not None:
        raise InputError("--quantize is for --format gguf. For hf, --dtype chooses bf16 or fp32.")
    if kind == "gguf" and dtype != "auto":
        raise InputError("--dtype is for --format hf. For gguf, --quantize chooses f16, q8_0 or q4_0.")
    from ft_recipes.results.export import export_gguf, export_hf

    result, place = _find(target, base), user_path(output)
    if kind == "hf":
        written = export_hf(result, place, dtype=dtype, base_weights=base_weights)
    else:
        written = export_gguf(result, place, quantize=quantize or "f16", base_weights=base_weights)
    for path in written:
        out.print(plain(path))


@click.command()
@click.argument("run")
def report(run: str) -> None:
    """Write RUN's report.html from its records so far. A run does this itself when it ends."""
    from ft_recipes.results.records import is_run
    from ft_recipes.results.report import save_report

    folder = user_path(run)
    if not is_run(folder):
        raise InputError(f"{run} lacks config.yaml or metrics.jsonl. Name a run's output_dir.")
    try:
        out.print(plain(save_report(folder)))
    except OSError as error:
        raise InputError(
            f"The report of {run} cannot be made ({error}). Check the folder's permissions."
        ) from None


COMMANDS = (generate, chat, evaluate, export, report)
