"""What a step reports."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass
class StepRecord:
    """One line of metrics.jsonl. `loss` is from before the update, `grad_norm` from before clipping."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    target_tokens: int
    seconds: float
    peak_memory_bytes: int
    val_loss: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """What else the recipe measures, such as DPO's reward margin."""

    def as_line(self) -> dict[str, float]:
        measured = {key: value for key, value in asdict(self).items() if value is not None}
        return {key: value for key, value in measured.items() if key != "figures"} | self.figures

    @classmethod
    def from_line(cls, line: dict[str, Any]) -> "StepRecord":
        known = {each.name: line[each.name] for each in fields(cls) if each.name in line}
        return cls(**known, figures={key: value for key, value in line.items() if key not in known})
