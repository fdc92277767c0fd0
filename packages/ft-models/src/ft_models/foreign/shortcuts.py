"""Finding out, by running it, which shortcuts give a foreign model's own output."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ft_models.api import LanguageModel
from ft_models.errors import ModelError

_TOKENS = 12
# Changes of a token's logits relative to their spread: between runs of the same shape, and of different ones.
_FP32_NOISE, _HALF_NOISE = (1e-4, 1e-3), (1e-2, 5e-2)


@dataclass(frozen=True)
class Paths:
    """The defaults are the plain path, which is right for every causal model."""

    fused: bool = False
    softcap: float | None = None
    packed: bool = False


class _Probed(LanguageModel, Protocol):
    """What the checks need of a `ForeignLM`."""

    paths: Paths
    training: bool

    @property
    def head(self) -> nn.Module: ...
    def __call__(self, *inputs: Any, **named: Any) -> Tensor: ...
    def train(self, mode: bool = True) -> nn.Module: ...
    def named_modules(self) -> Iterator[tuple[str, nn.Module]]: ...
    def compute_device(self) -> torch.device: ...
    def always_runs(self, path: str) -> bool: ...


def find_paths(model: _Probed, candidate: Paths) -> Paths:
    """Those of `candidate`'s shortcuts that reproduce the model's output.

    The number of passes does not depend on their results, so sharded processes stay in step.
    """
    generator = torch.Generator().manual_seed(0)
    # The lower half of a vocabulary holds ordinary, well-trained tokens.
    draws = torch.randint(
        1, max(2, model.config.vocab_size // 2), (3, _TOKENS), generator=generator, device="cpu"
    )
    length = min(_TOKENS, model.config.max_position_embeddings // 2)
    text, other, third = draws[:, :length].to(model.compute_device())
    with _undisturbed(model):
        model.paths = Paths()
        fused, compute_dtype = _head_is_last(model, text, candidate.softcap)
        model.train(False)
        narrow = compute_dtype != torch.float32 or model.get_input_embeddings().weight.dtype != torch.float32
        same_shape, any_shape = _HALF_NOISE if narrow else _FP32_NOISE

        own, half = model(text), length // 2
        changed_end = model(torch.cat([text[:half], other[half:]]))
        # The median, as rounding can send a single token to another expert.
        if _change(own[:half], changed_end[:half]).median() > same_shape:
            raise ModelError(
                f"In this {model.config.model_type} model a token sees those after it, so it cannot be trained to "
                "predict them. Name a causal language model."
            )
        packed = candidate.packed
        if packed:
            model.paths = Paths(packed=True)
            second, again = (
                model(torch.cat([first, text]), [length] * 2)[length:] for first in (other, third)
            )
            packed = bool(
                _change(second, again).max() <= same_shape and _change(own, second).max() <= any_shape
            )
    fused = fused and candidate.fused
    return Paths(fused, candidate.softcap if fused else None, packed)


def cache_agrees(model: _Probed, cache: object) -> bool:
    """Whether a text that grows a token at a time has, with this empty cache, the logits that it has whole."""
    length = min(_TOKENS, model.config.max_position_embeddings)
    text = torch.arange(1, length + 1, device=model.compute_device()) % model.config.vocab_size
    with _undisturbed(model):
        model.train(False)
        whole = model(text)[length // 2 :]
        try:
            stepwise = torch.cat([model(text[: end + 1], cache=cache) for end in range(length // 2, length)])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError):
            return False
    narrow = whole.dtype != torch.float32 or model.get_input_embeddings().weight.dtype != torch.float32
    return bool(_change(whole, stepwise).median() <= (_HALF_NOISE if narrow else _FP32_NOISE)[1])


def _head_is_last(model: _Probed, text: Tensor, softcap: float | None) -> tuple[bool, torch.dtype]:
    """Whether the logits are the head's output, and the dtype of its input.

    That output is replaced by a wide range of values: real logits may be too small to show a cap.
    """
    seen: list[tuple[torch.dtype, Tensor]] = []

    def substitute(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        ramp = torch.linspace(-200, 200, output.numel(), device=output.device).to(output.dtype)
        seen.append((inputs[0].dtype, ramp))
        return ramp.view(output.shape).clone()

    with model.head.register_forward_hook(substitute), _adapters_must_run(model):
        logits = model.train()(text)
    if len(seen) != 1 or seen[0][1].numel() != logits.numel():
        return False, logits.dtype
    dtype, ramp = seen[0]
    expected = ramp.float() if softcap is None else softcap * (ramp.float() / softcap).tanh()
    tolerance = 0 if softcap is None else 4 * torch.finfo(ramp.dtype).eps
    return torch.allclose(logits.float().flatten(), expected, rtol=tolerance, atol=tolerance), dtype


@contextlib.contextmanager
def _adapters_must_run(model: _Probed) -> Iterator[None]:
    """A layer whose weight is read by its parent would train without its adapter, and nothing would show."""
    idle = {
        module: path
        for path, module in model.named_modules()
        if hasattr(module, "lora_A") and model.always_runs(path)
    }

    def note(module: nn.Module, _: Any) -> None:
        idle.pop(module, None)

    with contextlib.ExitStack() as hooks:
        for module in idle:
            hooks.enter_context(module.register_forward_pre_hook(note))
        yield
    if idle:
        raise ModelError(
            f"This model never calls {next(iter(idle.values()))}, so an adapter there would have no effect. "
            "Name the other layers in lora.targets."
        )


@contextlib.contextmanager
def _undisturbed(model: _Probed) -> Iterator[None]:
    """No gradients, no graphs compiled for these odd shapes, and the mode and random state as they were."""
    training, paths, device = model.training, model.paths, model.compute_device()
    random_state = torch.random.fork_rng(
        [] if device.type in ("cpu", "mps") else [device], device_type=device.type
    )
    try:
        with torch.no_grad(), random_state, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train(training)
        model.paths = paths


def _change(logits: Tensor, others: Tensor) -> Tensor:
    # An offset of all of a token's logits changes nothing, and GPT-2's is far larger than their spread.
    finite = (logits.abs() < 1e30) & (others.abs() < 1e30)
    first, second = (values.float().where(finite, 0) for values in (logits, others))
    return (first - second).std(1) / first.std(1).clamp(min=1e-20)
