"""What a run logs, profiles and saves."""

from pathlib import Path
from typing import Any

from ft_recipes.compat.keys import Keys

_LOGGERS = {
    "WandBLogger": ("wandb", "project entity group tags notes mode log_dir"),
    "TensorBoardLogger": ("tensorboard", "log_dir"),
    "MLFlowLogger": ("mlflow", "tracking_uri experiment_name run_name"),
}


def translate_records(config: Keys, output_dir: Any) -> dict[str, Any]:
    config.differs_unless("log_every_n_steps", 1, "every step is logged")
    config.differs_unless("log_peak_memory_stats", True, "peak memory is always logged")
    config.differs_unless("log_level", "INFO", "the level of messages is fixed")
    config.differs_unless("enable_async_checkpointing", True, "checkpoints are written in the background")
    return _logger(config.section("metric_logger"), output_dir) | _profiler(config.section("profiler"))


def _logger(logger: Keys, output_dir: Any) -> dict[str, Any]:
    if not logger:
        return {}
    if logger.kind in ("DiskLogger", "StdoutLogger"):
        if logger.renamed(log_dir="log_dir", filename="filename"):
            logger.differs("", "steps are written to metrics.jsonl in the run's folder")
        return {"metric_logger": []}
    if logger.kind not in _LOGGERS:
        logger.refuse_component("Set metric_logger to tensorboard, wandb, mlflow or null")
        return {}
    name, options = _LOGGERS[logger.kind]
    entry = {"name": name} | (
        {"project": "torchtune"} | logger.renamed(name="run_name") if name == "wandb" else {}
    )
    entry |= logger.renamed(**{option: option for option in options.split()})
    # Each logger writes into the run's folder by default.
    if output_dir and Path(str(entry.get("log_dir"))).is_relative_to(str(output_dir)):
        del entry["log_dir"]
    for option in logger.rest():
        logger.differs(str(option), f"it is not passed on to {name}")
    return {"metric_logger": [entry]}


def _profiler(profiler: Keys) -> dict[str, Any]:
    if not profiler.flag("enabled"):
        profiler.rest()
        return {}
    start = 1 + profiler.count("wait_steps", 5) + profiler.count("warmup_steps", 5)
    steps = profiler.count("active_steps", 2)
    if others := profiler.rest():
        profiler.differs(
            "", f"one trace goes to the run's folder, whatever {', '.join(map(str, others))} say"
        )
    return {"profiler": {"start_step": start, "steps": steps}}
