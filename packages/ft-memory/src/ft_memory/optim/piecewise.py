"""Running any optimizer on bf16 and sharded weights, through plain fp32 copies of a few rows at a time."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ft_memory.optim.adamw import MOMENTS, FusedAdamW, LightOptimizer
from ft_memory.optim.gradients import local
from ft_memory.optim.in_backward import step_only
from ft_memory.optim.rounding import round_into
from ft_memory.optim.state import State, flatten, reshard, restore

_CPU_PIECE_ELEMENTS, _ACCELERATOR_PIECE_ELEMENTS = 2**20, 2**24


@dataclass(eq=False)
class Piece:
    """A run of one parameter's rows, and the tensor that the inner optimizer steps in its place."""

    name: str
    parameter: Tensor
    rows: slice
    # Where the run starts in the whole parameter, counting the rows of other processes.
    first_row: int
    stand_in: Tensor
    steps: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        held = local(tensor)
        # Most pieces are whole, and on a GPU each needless operation here is time that it stands idle.
        return held if held.shape == self.stand_in.shape else torch.atleast_1d(held)[self.rows]

    def weight_and_gradient(self) -> tuple[Tensor, Tensor]:
        assert self.parameter.grad is not None
        return self.of(self.parameter), self.of(self.parameter.grad)

    @property
    def draw(self) -> tuple[str, int]:
        """What decides the noise with which its last step is rounded."""
        return f"{self.name} {self.steps}", self.first_row * math.prod(self.parameter.shape[1:])

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + len(self.stand_in))

    @property
    def narrow(self) -> bool:
        return self.parameter.dtype == torch.bfloat16


class PiecewiseOptimizer(LightOptimizer):
    """Steps bf16 weights in fp32, a piece at a time, and rounds them back stochastically.

    The inner optimizer sees only ordinary fp32 tensors. Pieces need one that treats each element on its own;
    with `elementwise=False` it gets whole parameters, all in one step.
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        make_inner: Callable[[list[Tensor]], Optimizer],
        *,
        elementwise: bool,
    ) -> None:
        self._make_inner, self._elementwise = make_inner, elementwise
        self.pieces = {parameter: _cut(name, parameter, elementwise) for name, parameter in named_parameters}
        self.inner = make_inner([piece.stand_in for pieces in self.pieces.values() for piece in pieces])
        super().__init__(list(self.pieces), {"lr": float(self.inner.param_groups[0].get("lr") or 0)})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("This optimizer has one parameter group. Build another for other parameters.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("This optimizer takes no closure. Call backward, then step.")
        (group,) = self.param_groups
        for inner_group in self.inner.param_groups:
            if isinstance(inner_group.get("lr"), Tensor):  # torchao compiles its step around this tensor.
                inner_group["lr"].fill_(group["lr"])
            else:
                inner_group["lr"] = group["lr"]
        pieces = [piece for p in group["params"] if p.grad is not None for piece in self.pieces[p]]
        together = [piece for piece in pieces if not (piece.narrow and self._elementwise)]
        if together:
            self._step_pieces(together)
        for piece in pieces:
            if piece.narrow and self._elementwise and isinstance(self.inner, FusedAdamW):
                piece.steps += 1
                self.inner.step_in_bf16(piece.stand_in, *piece.weight_and_gradient(), *piece.draw)
            elif piece.narrow and self._elementwise:
                self._step_pieces([piece])

    def _step_pieces(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            weight, grad = piece.weight_and_gradient()
            piece.stand_in.data, piece.stand_in.grad = weight.float(), grad.float().contiguous()
        step_only(self.inner, [piece.stand_in for piece in pieces])
        for piece in pieces:
            piece.stand_in.grad = None
            piece.steps += 1
            if piece.narrow:
                round_into(piece.of(piece.parameter), piece.stand_in.data, *piece.draw)
                piece.stand_in.data = _placeholder(piece.stand_in)

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors keyed "name@first:end/entry", so that the dicts of several processes can be joined."""
        tensors: dict[str, Tensor] = {}
        for pieces in self.pieces.values():
            for piece in pieces:
                if piece.steps:
                    entries = {"steps": piece.steps, "inner": self.inner.state.get(piece.stand_in, {})}
                    tensors.update(flatten(entries, _key(piece.name, piece.span)))
        return tensors | dict(flatten(self._shared_state(), "@"))

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take this process's rows from the joined state of any number of processes."""
        saved: dict[str, list[range]] = {}
        for key in state_dict:
            if match := re.fullmatch(r"(.+)@(\d+):(\d+)/steps", key):
                saved.setdefault(match[1], []).append(range(int(match[2]), int(match[3])))
        for pieces in self.pieces.values():
            for piece in pieces:
                if piece.name in saved:
                    self._load_piece(
                        piece, sorted(saved[piece.name], key=lambda span: span.start), state_dict
                    )
        for key in state_dict:
            if key.startswith("@/"):
                self.inner.param_groups[0][key.removeprefix("@/")] = state_dict[key].item()

    def _load_piece(self, piece: Piece, saved: list[range], tensors: Mapping[str, Tensor]) -> None:
        span, sources = piece.span, []
        for source in saved:
            if source.start < span.stop and span.start < source.stop:
                key = _key(piece.name, source)
                shape = torch.Size((len(source), *piece.stand_in.shape[1:]))
                try:
                    state = restore(self._blank_state(piece, shape), tensors.__getitem__, f"{key}/inner")
                except KeyError as error:
                    raise ValueError(f"The saved state lacks {error}, which these options need.") from None
                sources.append(
                    (state, shape, slice(max(span.start - source.start, 0), span.stop - source.start))
                )
                piece.steps = int(tensors[f"{key}/steps"])
        if sum(len(range(shape[0])[rows]) for _, shape, rows in sources) != len(span):
            raise ValueError(f"The optimizer's saved state does not cover each row of {piece.name} once.")
        exact = sources[0][0] if span in saved else None
        state = reshard(self._blank_state(piece, piece.stand_in.shape), sources) if exact is None else exact
        if piece.narrow and isinstance(self.inner, FusedAdamW):
            state |= {key: state[key].bfloat16() for key in MOMENTS}
        self.inner.state[piece.stand_in] = state

    def _blank_state(self, piece: Piece, shape: torch.Size) -> State:
        """Optimizers make their state in their first step, so take one on a throwaway tensor."""
        throwaway = torch.nn.Parameter(piece.stand_in.new_ones(shape))
        throwaway.grad = torch.ones_like(throwaway)
        optimizer = self._make_inner([throwaway])
        optimizer.step()
        return optimizer.state[throwaway]

    def _shared_state(self) -> State:
        """Numbers that an optimizer keeps beside its options, such as an estimate of the step size."""
        group = self.inner.param_groups[0]
        changing = group.keys() - {"params", "lr", *inspect.signature(type(self.inner)).parameters}
        return {key: group[key] for key in sorted(changing) if type(group[key]) in (int, float)}


def _key(name: str, span: range) -> str:
    return f"{name}@{span.start}:{span.stop}"


def _placeholder(like: Tensor) -> Tensor:
    """An fp32 tensor of the same shape that takes no memory."""
    return like.new_zeros((), dtype=torch.float32).expand(like.shape)


def piece_elements(weight: Tensor) -> int:
    return _CPU_PIECE_ELEMENTS if weight.is_cpu else _ACCELERATOR_PIECE_ELEMENTS


def _cut(name: str, parameter: Tensor, elementwise: bool) -> list[Piece]:
    if parameter.dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"{name} is {parameter.dtype}. Train it in float32 or bfloat16.")
    held = torch.atleast_1d(local(parameter))
    if not held.is_contiguous():
        raise ValueError(
            f"{name} is not contiguous, which fused optimizers need. Call contiguous() on its data."
        )
    if not held.numel():
        return []
    narrow, step = parameter.dtype == torch.bfloat16, len(held)
    if narrow and elementwise:
        # A multiple of 256 rows, where that fits, keeps low-bit optimizers' blocks whole.
        step = max(1, piece_elements(held) // held[0].numel())
        step -= step % 256 if step > 256 else 0
    first_row = _first_row(parameter)
    pieces = []
    for start in range(0, len(held), step):
        rows = slice(start, start + step)
        stand_in = torch.nn.Parameter(held[rows])
        if narrow:
            stand_in.data = _placeholder(stand_in)
        pieces.append(Piece(name, parameter, rows, first_row + start, stand_in))
    return pieces


def _first_row(parameter: Any) -> int:
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        if placement.is_shard(0):
            mesh = parameter.device_mesh
            return mesh.get_local_rank(axis) * math.ceil(len(parameter) / mesh.size(axis))
    return 0
