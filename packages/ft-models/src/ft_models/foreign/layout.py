"""Between a foreign model's parameters and its files, by transformers' own table of conversions."""

import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ft_models.checkpoint.layouts import Conversion, Shapes, shapes_of
from ft_models.errors import ModelError

_Step = Callable[[dict[str, Tensor]], dict[str, Tensor]]
# Older versions of transformers saved these, and they follow from the config.
_STALE = (
    r"\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.masked_bias$",
    r"\.(attn|attention)\.(bias|causal_mask)$",
)


class ForeignLayout:
    """Writes what `save_pretrained` would, and reads what `from_pretrained` would.

    `network` is as transformers builds it, and `model` is ft's form of it.
    """

    def __init__(self, network: Any, model: nn.Module) -> None:
        self._network = network
        self._theirs: dict[str, Tensor] = network.state_dict(keep_vars=True)
        self._ours = shapes_of(model)
        own_name = {id(tensor): name for name, tensor in self._theirs.items() if name in self._ours}
        self.ties: Mapping[str, str] = {
            name: own_name[id(tensor)]
            for name, tensor in self._theirs.items()
            if name not in self._ours and id(tensor) in own_name
        }
        self._transposed = {
            f"{path}.weight" for path, module in model.named_modules() if getattr(module, "transposed", False)
        }

    def reading(self, stored: Shapes) -> list[Conversion]:
        ignored = [*_STALE, *(self._network._keys_to_ignore_on_load_unexpected or ())]
        conversions = []
        for name, (keys, converter) in self._groups(stored).items():
            if name not in self._theirs:
                if not any(re.search(pattern, key) for pattern in ignored for key in (name, *keys)):
                    conversions.append(Conversion(tuple(keys), {name: stored[next(iter(keys))]}))
            elif converter is None and len(keys) > 1:
                raise ModelError(f"{' and '.join(keys)} both give {name}")
            elif converter is None and not self._differs(name):
                conversions.append(Conversion(tuple(keys), {name: stored[next(iter(keys))]}))
            else:
                step = functools.partial(self._load, name, keys, converter)
                conversions.append(_traced({key: stored[key] for key in keys}, step))
        return conversions

    def writing(self, parameters: Shapes) -> list[Conversion]:
        stored = {key: tuple(tensor.shape) for key, tensor in self._store(_empty(parameters)).items()}
        # Reading them back shows which parameters end up in which of the files' tensors.
        return [
            Conversion(tuple(names), {keys[0]: stored[keys[0]]})
            if apply is None
            else _traced({name: parameters[name] for name in names}, self._store)
            for keys, names, apply in self.reading(stored)
        ]

    def _groups(self, stored: Shapes) -> dict[str, tuple[dict[str, str | None], Any]]:
        """For each first parameter: its keys with the pattern that each matched, and their converter."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        table = get_model_conversion_mapping(self._network)
        renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
        by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        prefix = self._network.base_model_prefix
        groups: dict[str, tuple[dict[str, str | None], Any]] = {}
        for key in sorted(stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._theirs)
            if name not in self._theirs and key in self._theirs:
                name, pattern = key, None
            groups.setdefault(name, ({}, by_pattern.get(pattern)))[0][key] = pattern
        return groups

    def _differs(self, name: str) -> bool:
        return name in self._transposed or self._theirs[name].ndim == 0

    def _load(
        self, first: str, patterns: dict[str, str | None], converter: Any, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        if converter is None:
            made = dict(zip([first], tensors.values(), strict=True))
        else:
            converter = copy.deepcopy(converter)  # It collects its inputs.
            for key, tensor in tensors.items():
                converter.add_tensor(first, key, patterns[key], tensor)
            results = converter.convert(first, model=self._network, config=self._network.config)
            made = {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
        return {name: t.T if name in self._transposed else torch.atleast_1d(t) for name, t in made.items()}

    def _store(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        theirs = {
            name: t.T if name in self._transposed else t if self._theirs[name].ndim else t.reshape(())
            for name, t in tensors.items()
        }
        return revert_weight_conversion(self._network, theirs)


def _empty(shapes: Shapes) -> dict[str, Tensor]:
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def _traced(inputs: Shapes, step: _Step) -> Conversion:
    """A dry run on empty tensors tells the names and shapes that `step` will give."""
    try:
        outputs = {name: tuple(tensor.shape) for name, tensor in step(_empty(inputs)).items()}
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise ModelError(
            f"{next(iter(inputs))} does not fit the tensors it belongs with ({error})"
        ) from error

    def apply(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        made = step(dict(zip(inputs, tensors, strict=True)))
        return [made[name] for name in outputs]

    return Conversion(tuple(inputs), outputs, apply)
