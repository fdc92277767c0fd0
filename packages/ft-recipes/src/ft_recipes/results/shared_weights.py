"""Holding a base's weights once for several models."""

from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor, nn

import ft_peft
from ft_peft.reading import Adapter


class SharedWeights:
    """The weights that earlier models hold just as their base has them."""

    def __init__(self) -> None:
        self._bases: dict[Hashable, dict[str, Tensor]] = {}

    def share(self, base: Hashable, model: nn.Module, adapter: Path | None, device: torch.device) -> set[str]:
        """Give memory to the parameters of an empty model that loading `adapter` leaves alone.

        Returns the names of those that an earlier model has filled. The caller must fill the others.
        """
        held, own = self._bases.setdefault(base, {}), _overwritten(model, adapter)
        filled = set()
        for name, parameter in model.named_parameters():
            # The parts of a weight in NF4 have names that start with its own.
            if name.startswith(own):
                continue
            if name in held:
                filled.add(name)
            else:
                held[name] = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            # In place, so that tied weights stay tied.
            torch.utils.swap_tensors(parameter, nn.Parameter(held[name], requires_grad=False))
        return filled


def _overwritten(model: nn.Module, folder: Path | None) -> tuple[str, ...]:
    """Only a linear layer's factors and trained rows stay beside a weight. Any other change is written into it."""
    if folder is None:
        return ()
    adapter = Adapter(folder, model)
    names = [
        name
        for name, change in adapter.changes.items()
        if change.values is not None or (change.factors and change.factors.transposed)
    ]
    if adapter.tables and ft_peft.adapted_tables(model, folder).rewritten:
        names += [f"{adapter.tables.embedding}.", f"{adapter.tables.head}."]
    return tuple(names)
