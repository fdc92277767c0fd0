"""What the host launches in one LoRA step on a GPU, traced on fake tensors. No GPU is used.

The step is that of the GPU benchmark. A launch is an operator that computes on the device: a large product,
attention or an operator over many tensors may be several kernels. Reading a value, which would make the host wait,
fails on a fake tensor, so a trace that ends has no such wait.
"""

import collections
import contextlib
import dataclasses
import json
import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ft_kernels
import ft_memory
import ft_models
import ft_recipes
from ft_recipes.build.mechanics import optimizer_choice
from ft_recipes.build.transforms import transform
from ft_recipes.data import Example
from ft_recipes.data.batches import micro_batches
from ft_recipes.machine.placement import OneDevice
from ft_recipes.planning.plan import request_for
from ft_recipes.training.stepper import Stepper
from tools.benchmark.harness.options import benchmark_parser, save_json
from tools.benchmark.harness.shapes import qwen3

T = TypeVar("T")

NF4, CHECKPOINT, GRAPHS = "lora.quantize_base=nf4", "enable_activation_checkpointing=true", "cuda_graphs=true"
CANDIDATES = {
    "plain": ["kernels=false"],
    "kernels": [],
    "graphs": [GRAPHS],
    "lean-plain": [NF4, CHECKPOINT, "kernels=false"],
    "lean-graphs": [NF4, CHECKPOINT, GRAPHS],
}
SHAPE = qwen3(width=1024, inner=3072, blocks=28, heads=16, tied=True)
_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")


class Launches(NamedTuple):
    by_host: collections.Counter[str]
    in_graphs: int


class _Counter(TorchDispatchMode):
    """Looks inside each of ft's operators that has no kernel."""

    def __init__(self, fused: Collection[str]) -> None:
        super().__init__()
        self._fused = fused
        self.by_host: collections.Counter[str] = collections.Counter()
        self.in_graphs = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.name().partition(".")[0]
        if name.startswith("ft_") and name not in self._fused:
            with torch.overrides.enable_reentrant_dispatch(), torch.no_grad(), self:
                return function._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        result = function(*args, **kwargs or {})
        computes = not (
            function.is_view or name.startswith("prim::") or name.partition("::")[2] in _ALLOCATING
        )
        if computes and any(isinstance(each, FakeTensor) for each in tree_leaves((args, result))):
            self.by_host[name] += 1
        return result

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        before = self.by_host.total()
        result = work()
        recorded = self.by_host.total() - before

        def replay() -> None:
            self.by_host["a graph"] += 1
            self.in_graphs += recorded

        return replay, result


def trace(shape: dict[str, Any], keys: Sequence[str], row_tokens: int = 2048) -> Launches:
    """Of the second step, as the first records the graphs and makes the optimizer's state."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape | {"dtype": "bfloat16"}))
        common = [
            f"model={folder}",
            "device=H100",
            "lora.rank=16",
            "batch_size=2",
            f"max_seq_len={row_tokens}",
        ]
        config = ft_recipes.load_config("lora-single", None, [*common, *keys], needs_data=False)
        request = request_for("lora-single", config, 1, 1, None)
    placement, mechanics = (
        OneDevice(torch.device("cpu")),
        dataclasses.replace(request.mechanics, kernels=False),
    )
    setup, objective = request.set_up(placement)
    transform(setup, objective, mechanics, None)
    counter = _Counter(ft_kernels.POINTWISE if request.mechanics.kernels else ())
    recorder = mock.Mock(
        record=counter.record, preparing=contextlib.nullcontext, timed=lambda work: (1, work())
    )
    row = np.zeros(row_tokens, np.int64)
    (batch,) = micro_batches([[Example(row, row)] * 2], 1, 0, 1)
    with (
        # The trial of a recording needs values and times, which fake tensors lack.
        mock.patch.multiple(
            "ft_models.graphs.replay", Recorder=lambda _: recorder, _agree=lambda *_: True, _WORTHWHILE_TIME=9
        ),
        warnings.catch_warnings(action="ignore"),  # A fake tensor's address means nothing.
        # A memory trace cuts loops short.
        mock.patch("ft_memory.fake_tensors.is_fake", lambda _: False),
        ft_memory.trace_memory(accelerator="cuda"),
    ):
        ft_models.allocate(setup.model, placement.storage)
        optimizer = optimizer_choice(config).build(setup.model.named_parameters())
        stepper = Stepper(setup.model, optimizer, objective, placement, config, mechanics)
        batch = batch._replace(ids=torch.empty(len(batch.ids)).long())
        with counter:
            for step in (1, 2):
                counter.by_host.clear()
                counter.in_graphs = 0
                stepper.update([batch], len(batch.ids), step)
    return Launches(counter.by_host, counter.in_graphs)


def main() -> None:
    args = benchmark_parser(__doc__, CANDIDATES).parse_args()
    print("| Candidate | Launched by the host | Inside graphs | Most frequent |\n|---|--:|--:|---|")
    results = {}
    for name in args.only:
        by_host, in_graphs = results[name] = trace(SHAPE, CANDIDATES[name])
        frequent = ", ".join(f"{count} {operator}" for operator, count in by_host.most_common(5))
        print(f"| {name} | {by_host.total():,} | {in_graphs:,} | {frequent} |", flush=True)
    save_json(args.json, results)


if __name__ == "__main__":
    main()
