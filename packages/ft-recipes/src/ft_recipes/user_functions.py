"""A user's function that scores answers, with the signature of TRL's reward functions."""

import asyncio
import functools
import hashlib
import inspect
import math
import pkgutil
import sys
import threading
import traceback
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ft_recipes.errors import InputError, did_you_mean
from ft_recipes.paths import user_path

_SIGNATURE = "(prompts, completions, completion_ids, **columns)"
_RETURN = "Return a finite number for each completion, or None to leave it out."


class Completion(NamedTuple):
    """One answer, with all that a function is told of it."""

    place: str
    """Where its row is, for messages."""
    prompt: Any
    completion: Any
    ids: Sequence[int]
    columns: Mapping[str, Any]


def names_function(name: str) -> bool:
    """Whether it has the form FILE.py:FUNCTION or MODULE:FUNCTION. Nothing is opened."""
    place, _, function = name.rpartition(":")
    return bool(place) and function.isidentifier()


def with_absolute_file(name: str) -> str:
    """So that it names the same function from any working directory."""
    place, _, function = name.rpartition(":")
    return f"{user_path(place).absolute()}:{function}" if place.endswith(".py") else name


@dataclass(frozen=True)
class UserFunction:
    name: str
    """The function's own, without its file."""
    given: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, given: str) -> "UserFunction":
        """Runs the file or imports the module, so `given` must come from the user. Raises InputError."""
        place, _, name = given.rpartition(":")
        is_file = place.endswith(".py")
        if is_file and not user_path(place).is_file():
            raise InputError(f"{given}: there is no file {place}. Paths start at {Path.cwd()}.")
        try:
            module = _run_file(user_path(place).resolve()) if is_file else pkgutil.resolve_name(f"{place}:")
        except (Exception, SystemExit) as error:
            fix = "Mend the file" if is_file else "Name a module that is installed, or a FILE.py"
            raise InputError(
                f"{given}: {place} cannot be loaded, as it raises {_cause(error)}. {fix}."
            ) from error
        if not callable(function := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if callable(value)]
            advice = did_you_mean(name, known, f"Define {name}{_SIGNATURE} in it.")
            raise InputError(f"{given}: {place} has no function {name}. {advice}")
        return cls(name, given, function)

    def __call__(self, answers: Sequence[Completion]) -> list[float | None]:
        """A score for each answer, from one call. Raises InputError, which names the row at fault."""
        try:
            returned = self._call(answers)
        except (Exception, SystemExit) as error:
            place, cause = self._first_failure(answers) or (f"the rows from {answers[0].place} on", error)
            raise InputError(f"{self.given} fails on {place}, with {_cause(cause)}. Mend it.") from cause
        scores = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            raise InputError(
                f"{self.given} returns {scores!r:.60} for {len(answers)} completions. "
                "Return a list with one score for each."
            )
        return [self._number(score, answer.place) for score, answer in zip(scores, answers, strict=True)]

    def _call(self, answers: Sequence[Completion]) -> Any:
        names = dict.fromkeys(name for answer in answers for name in answer.columns)
        keywords = {name: [answer.columns.get(name) for answer in answers] for name in names} | {
            "prompts": [answer.prompt for answer in answers],
            "completions": [answer.completion for answer in answers],
            "completion_ids": [list(answer.ids) for answer in answers],
        }
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            keywords = {name: values for name, values in keywords.items() if name in parameters}
        returned = self.function(**keywords)
        if inspect.isawaitable(returned):
            return asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop()).result()
        return returned

    def _first_failure(self, answers: Sequence[Completion]) -> tuple[str, BaseException] | None:
        for answer in answers:
            try:
                self._call([answer])
            except (Exception, SystemExit) as error:
                return answer.place, error
        return None

    def _number(self, score: Any, place: str) -> float | None:
        score = score.tolist() if hasattr(score, "tolist") else score
        if score is None:
            return None
        if not isinstance(score, int | float) or not abs(score) < math.sqrt(sys.float_info.max):
            raise InputError(f"{self.given} returns {score!r:.60} for {place}. {_RETURN}")
        return float(score)


def _run_file(path: Path) -> types.ModuleType:
    """Functions of one file share its module, for as long as its text is the same."""
    source = path.read_bytes()
    name = f"ft_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:  # As a script does, it may import the files beside it.
            sys.path.append(str(path.parent))
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # It would stop the loop, and leave the caller waiting.
        raise RuntimeError(f"exit({error.code})") from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's client is bound to it. In a thread, as a notebook has its own loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ft-functions", daemon=True).start()
    return loop


def _cause(error: BaseException) -> str:
    """With the line that raised it, in place of a traceback."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    own = [(frame, line) for module, frame, line in frames if module.startswith("ft_user_")]
    where = f" ({Path(own[-1][0].f_code.co_filename).name}, line {own[-1][1]})" if own else ""
    return f"{type(error).__name__}: {str(error)[:300].rstrip('.')}{where}"
