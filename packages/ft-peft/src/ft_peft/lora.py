"""Adding LoRA or DoRA to any model, and the adapters' first values."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from ft_peft import kernels
from ft_peft.linear import AdaptedLinear, Factor, convert, converted_layers, select_layers
from ft_peft.token_rows import TrainedRows, trained_rows


def add_lora(
    model: nn.Module,
    *,
    rank: int = 8,
    alpha: float = 16.0,
    dropout: float = 0.0,
    targets: str | Collection[str] = "all",
    dora: bool = False,
    seed: int = 0,
) -> None:
    """Adapt the linear layers named by `targets` in place, and freeze everything else.

    `targets` is "all" (every linear layer but the output head) or the ends of module paths.
    On the meta device the adapters stay empty: fill them from `initial_factors` and `initial_magnitudes`.
    """
    if rank < 1 or alpha <= 0 or not 0 <= dropout < 1:
        raise ValueError(
            f"Expected rank >= 1, alpha > 0 and 0 <= dropout < 1; got {rank}, {alpha}, {dropout}."
        )
    check_no_adapters(model)
    layers = select_layers(model, targets)
    model.requires_grad_(False)
    for layer in layers.values():
        adapt(layer, rank, alpha, dropout, dora=dora)
    if not any(layer.weight.is_meta for layer in layers.values()):
        with torch.no_grad():
            for name, values in (*initial_factors(model, seed), *initial_magnitudes(model)):
                model.get_parameter(name).copy_(values)


def check_no_adapters(model: nn.Module) -> None:
    if adapted_layers(model):
        raise ValueError("The model already has adapters. Merge them first.")


def adapt(linear: nn.Linear, rank: int, alpha: float, dropout: float, *, dora: bool) -> AdaptedLinear:
    """Give one layer an adapter whose values are still to be set."""
    layer, device = convert(linear), linear.weight.device
    layer.lora_A = Factor(rank, layer.in_features, device=device)
    layer.lora_B = Factor(layer.out_features, rank, device=device)
    if dora:
        layer.lora_magnitude_vector = Factor(layer.out_features, device=device)
    layer.adapted, layer.dora = True, dora
    layer.alpha, layer.scale, layer.dropout = alpha, alpha / rank, dropout
    return layer


def adapted_layers(model: nn.Module) -> dict[str, AdaptedLinear]:
    return {path: layer for path, layer in converted_layers(model).items() if layer.adapted}


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Run the base model alone, without gradients. Call no backward inside: it may recompute a forward."""
    adapters: list[AdaptedLinear | TrainedRows] = [
        *adapted_layers(model).values(),
        *trained_rows(model).values(),
    ]
    layers = [layer for layer in adapters if not layer.bypassed]
    for layer in layers:
        layer.bypassed = True
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.bypassed = False


def parameter_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def initial_factors(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Each A uniform, as in PEFT, and each B zero. They depend on `seed` alone, not on the device."""
    generator = torch.Generator().manual_seed(seed)
    for path, layer in adapted_layers(model).items():
        bound = layer.in_features**-0.5
        a = torch.empty(layer.lora_A.weight.shape, device="cpu").uniform_(-bound, bound, generator=generator)
        yield parameter_name(path, "lora_A.weight"), a
        yield parameter_name(path, "lora_B.weight"), torch.zeros(layer.lora_B.weight.shape, device="cpu")


def initial_magnitudes(
    model: nn.Module, local: Callable[[Tensor], Tensor] = lambda parameter: parameter
) -> Iterator[tuple[str, Tensor]]:
    """DoRA's magnitudes: the lengths of the base weights' rows, which are read only when asked for.

    `local` gives the rows of a parameter that this process holds.
    """
    for path, layer in adapted_layers(model).items():
        if layer.dora:
            stored = [local(part).detach() for part in layer.stored]
            tiles = kernels.tiles(stored, layer.in_features, torch.float32)
            lengths = torch.cat([torch.linalg.vector_norm(tile, dim=1) for _, tile in tiles])
            yield parameter_name(path, "lora_magnitude_vector.weight"), lengths
