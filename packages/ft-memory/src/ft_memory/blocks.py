"""Finding a model's blocks, the unit that every technique works on, and attaching to them in place."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the `ModuleList` or `Sequential` that holds the most parameters.

    A model with several stacks can list them all in a method `blocks`.
    """
    if isinstance(listed := getattr(model, "blocks", None), MethodType):
        return list(listed())
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    if not stacks:
        raise ValueError(f"{type(model).__name__} has no ModuleList or Sequential. Pass its blocks yourself.")
    return list(max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())))


def find_head(model: nn.Module) -> nn.Module | None:
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings()  # type: ignore[operator]
    heads = (getattr(model, name, None) for name in ("lm_head", "output", "head"))
    return next((head for head in heads if isinstance(head, nn.Module)), None)


def wrap_forward(module: nn.Module, wrap: Callable[[Forward], Forward]) -> None:
    """Replace `forward` with `wrap(forward)`, both taking the module first. Names and hooks are untouched.

    Bound as a method, so that a deep copy of the module runs on its own parameters.
    """
    current = module.forward
    if isinstance(current, MethodType) and current.__self__ is module:
        function: Forward = current.__func__
    else:

        def function(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return current(*args, **kwargs)

    module.forward = MethodType(wrap(function), module)


def before_backward(block: nn.Module, action: Callable[[], None]) -> None:
    """Call `action` whenever backward is about to enter `block`."""

    def watch(_: nn.Module, __: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple | list) else [output]
        for tensor in outputs:
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: action())

    block.register_forward_hook(watch)
