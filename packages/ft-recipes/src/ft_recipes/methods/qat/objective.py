"""Quantisation-aware training: the model learns with the rounding that it will have once converted."""

import logging
from pathlib import Path

from torch import Tensor, nn

import ft_peft
from ft_recipes.build.objective import Objective, Running
from ft_recipes.build.setup import Setup
from ft_recipes.data.batches import MicroBatch
from ft_recipes.errors import InputError, as_input_error
from ft_recipes.methods.qat import QatConfig
from ft_recipes.methods.qat.conversion import add_rounding, check_convertible, write_quantized_model

logger = logging.getLogger(__name__)


def qat(setup: Setup) -> Objective:
    settings, model = setup.section(QatConfig), setup.model
    with as_input_error(f"{setup.config.model} cannot be quantised. "):
        uneven = add_rounding(model, settings)
    # Off until the first batch: a model of transformers compares its paths before that, which needs exactness.
    ft_peft.set_fake_quantization(model, False)
    if setup.schedule is None:
        return QuantisationAware(setup, start_step=1)
    if settings.start_step > setup.schedule.steps:
        raise InputError(
            f"qat.start_step={settings.start_step}, but the run ends after step {setup.schedule.steps}, "
            "so it would never train with quantisation. Lower it, or train longer."
        )
    check_convertible(setup)
    if uneven:
        logger.warning(
            "qat.group_size=%d does not divide the rows of %s, so their last group is shorter. ft loads that, "
            "but torchao's kernels do not.",
            settings.group_size,
            ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in uneven)),
        )
    return QuantisationAware(setup, settings.start_step)


class QuantisationAware(Objective):
    """Validation always rounds, so that each of its losses is that of the model converted there and then."""

    def __init__(self, setup: Setup, start_step: int) -> None:
        self._setup, self._start_step = setup, start_step
        self._waiting = False

    def start_step(self, step: int) -> None:
        self._waiting = step < self._start_step

    def __call__(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        ft_peft.set_fake_quantization(model, not (self._waiting and model.training))
        return super().__call__(model, batch)

    def finish(self, run: Running, folder: Path) -> dict[str, object]:
        if self._waiting:
            logger.warning("The run stopped before qat.start_step, so it never trained with quantisation.")
        ft_peft.set_fake_quantization(run.model, True)
        write_quantized_model(self._setup, folder / "quantized")
        return {"quantized": str(folder / "quantized")}
