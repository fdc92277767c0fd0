"""A Jinja sandbox that stops a template whose work or text is out of all proportion to its input.

Work is counted and not timed, so a template passes or fails alike on every machine.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes, runtime, sandbox, visitor

# What any rendering may use. A large conversation adds to both.
_STEPS, _SIZE = 100_000, 1_000_000
_CHARACTERS_IN_A_STEP = 1000
# Filters and methods whose result grows with an argument, and so is estimated before it is built.
_GROWING = frozenset(
    {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "round"}
    | {"replace", "join", "format"}
)
_FORMAT_WIDTH = re.compile(r"[%:.][-+#<>^ ]*(\d{1,18})")
_BUILDS = (nodes.Add, nodes.Concat, nodes.List, nodes.Tuple, nodes.Dict)


class Runaway(Exception):
    """The template has used up what it is allowed."""


class _Budget:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables: Mapping[str, Any] | None = variables
        self._steps, self._size = _STEPS, _SIZE

    def spend(self, steps: int, size: int = 0) -> None:
        """`size` is that of the value which these steps build."""
        self._steps -= steps + size // _CHARACTERS_IN_A_STEP
        if self._steps < 0 or size > self._size:
            self.check(size)

    def check(self, size: int) -> None:
        if self._variables is not None:  # Few renderings get this far, so the input is measured only now.
            characters, turns = _measure(self._variables, float("inf")), len(self._variables["messages"])
            # Some templates look through all the messages for each one.
            self._steps += 10 * turns**2 + 4 * characters + turns * characters // 100
            self._size += 20 * characters
            self._variables = None
        if size > self._size:
            raise Runaway(f"builds a value of more than {self._size:,} characters")
        if self._steps < 0:
            raise Runaway("loops far more than the conversation can need")

    def size_of(self, value: Any) -> int:
        if type(value) is str:
            return len(value)
        size = _measure(value, self._size)
        if size > self._size:
            self.check(size)  # If this passes, the limit has grown.
            size = _measure(value, self._size)
        return size


_budget: ContextVar[_Budget] = ContextVar("budget")


def _measure(value: Any, most: float) -> int:
    """About the length of the value as text. Stops counting beyond `most`."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        item = waiting.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length()
        elif isinstance(item, list | tuple | dict):
            size += 4 * len(item)
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _looped(items: Iterable[Any]) -> Iterable[Any]:
    items = items if isinstance(items, Sized) else list(items)
    _budget.get().spend(len(items))
    return items


def _built(value: Any) -> Any:
    budget = _budget.get()
    budget.spend(0, budget.size_of(value))
    return value


def _returned(value: Any) -> Any:
    if isinstance(value, str | list) and len(value) > _CHARACTERS_IN_A_STEP:
        _budget.get().spend(0 if isinstance(value, str) else len(value), len(value))
    return value


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    budget = _budget.get()
    texts = [each for each in arguments if isinstance(each, str)]
    widest = max([0, *map(len, texts), *(abs(each) for each in arguments if isinstance(each, int))])
    if name == "format":
        size = sum(map(int, _FORMAT_WIDTH.findall(str(subject))))
    elif name == "replace":
        size = str(subject).count(texts[0]) * len(texts[1]) if len(texts) > 1 else 0
    elif name == "join":
        size = budget.size_of(subject) + len(subject) * widest
    elif name in ("indent", "expandtabs"):
        size = widest * (1 + str(subject).count("\n" if name == "indent" else "\t"))
    else:
        size = widest
    budget.spend(1, size)


def _checked_filter(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its own state first.
    first = int(hasattr(original, "jinja_pass_arg"))

    @wraps(original)
    def checked(*arguments: Any, **options: Any) -> Any:
        subject, *others = arguments[first:]
        subject = list(subject) if name == "join" else subject
        _check_growth(name, subject, [*others, *options.values()])
        return original(*arguments[:first], subject, *others, **options)

    return checked


class _Metering(visitor.NodeTransformer):
    """Passes loops, and the values that a template can keep and build on, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_looped", _kept(node.iter))
        elif isinstance(node, nodes.Assign):
            node.node = _kept(node.node)
        elif isinstance(node, nodes.Keyword):
            node.value = _kept(node.value)
        elif isinstance(node, nodes.With):
            node.values = list(map(_kept, node.values))
        elif isinstance(node, nodes.Call):
            node.args = list(map(_kept, node.args))
        elif isinstance(node, nodes.Filter) and node.node is not None:
            return _through("_returned", node)
        return node


def _kept(node: Any) -> Any:
    return _through("_built", node) if isinstance(node, _BUILDS) or node.find(_BUILDS) else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self.filters.update(filters, _looped=_looped, _built=_built, _returned=_returned)
        for name in self.filters.keys() & _GROWING:
            self.filters[name] = _checked_filter(name, self.filters[name])
        del self.globals["lipsum"]  # It writes any amount of random text.

    def metered(self, source: str) -> jinja2.Template:
        """A template for `render`."""
        return self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

    def call(self, context: runtime.Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str) and function.__name__ == "join" and arguments:
            arguments = (list(arguments[0]), *arguments[1:])
            _check_growth("join", arguments[0], [subject])
        elif isinstance(subject, str) and function.__name__ in _GROWING:
            _check_growth(function.__name__, subject, [*arguments, *options.values()])
        elif isinstance(function, runtime.LoopContext) and arguments:
            arguments = (_looped(arguments[0]),)
        _budget.get().spend(1)
        result = super().call(context, function, *arguments, **options)
        return _built(result) if function is dict else _returned(result)

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%":
            if isinstance(left, str):
                _check_growth("format", left, [])
        elif isinstance(left, int) and isinstance(right, int):
            bits = (
                left.bit_length() * abs(right) if operator == "**" else left.bit_length() + right.bit_length()
            )
            budget.spend(0, 100 * bits)  # Long numbers are far slower to build than texts.
        elif isinstance(left, int) or isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.spend(0, max(times, 0) * budget.size_of(repeated))
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        """Jinja joins all output with this, that of macros and blocks too."""
        budget, kept, size = _budget.get(), [], 0
        for part in parts:
            kept.append(part)
            size += len(part)
            if size > _SIZE:
                budget.check(size)
        budget.spend(0, size)
        return "".join(kept)


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """`variables` has `messages`. Raises Runaway, and whatever the template raises."""
    token = _budget.set(_Budget(variables))
    try:
        return template.render(variables)
    except RecursionError:
        raise Runaway("calls itself without end") from None
    except OverflowError:
        raise Runaway("asks for a huge range or number") from None
    finally:
        _budget.reset(token)
