"""torchao's optimizer that keeps its state in host memory and steps there."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torchao.optim import CPUOffloadOptimizer


class OffloadedOptimizer(CPUOffloadOptimizer):  # type: ignore[misc]
    """Gives torchao's wrapper inner optimizers that round stochastically, and their flat state."""

    def __init__(
        self, trainable: list[tuple[str, Tensor]], make: Callable[[Iterable[tuple[str, Tensor]]], Optimizer]
    ) -> None:
        names = (name for name, _ in trainable)

        def make_one(groups: list[dict[str, Any]], **_: Any) -> Optimizer:
            return make([(next(names), groups[0]["params"])])

        # With no size below which a parameter stays on the device, it asks for one optimizer each, in order.
        super().__init__([parameter for _, parameter in trainable], make_one, minimal_size=0)

    def state_dict(self) -> dict[str, Tensor]:
        return {key: value for part in self.optim_dict.values() for key, value in part.state_dict().items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        for on_device, part in self.optim_dict.items():
            self.param_d2h_map[on_device].copy_(on_device.detach())
            part.load_state_dict(state_dict)
