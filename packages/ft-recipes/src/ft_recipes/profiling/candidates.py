"""The presets and the single switches, as changes to a given config."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import ft_memory
from ft_recipes.errors import InputError
from ft_recipes.settings import Config

Settings = dict[str, Any]

PRESETS = {"given": "as given", "memory": "all savings", "speed": "all speed-ups"}
_ONLY_COST = (
    *("enable_activation_checkpointing", "checkpointed_blocks", "selective_checkpointing", "compile", "fsdp"),
    *("enable_activation_offloading", "offload_with_stream", "stream_weights", "optimizer_in_bwd"),
    *("micro_batch_tokens", "mlp_tile_tokens", "cuda_graphs", "kernels", "memory_budget", "device"),
)
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_MINIMAL_TARGETS = ["q_proj", "v_proj"]


class Change(NamedTuple):
    label: str
    settings: Settings
    environment: dict[str, str] | None = None
    obstacle: str = ""
    """Why it cannot apply, where the config's own rules would not say."""


@dataclass(frozen=True)
class Given:
    """The given config at one batch size and length."""

    config: Config
    device: torch.device
    longest_row: int
    processes: int | None
    resolved: Settings
    """What its `auto` settings came to."""
    check: Callable[[Settings], object]
    """Raises InputError if the config cannot take these settings."""

    def configured(self, key: str) -> Any:
        value: Any = self.config
        for part in key.split("."):
            value = getattr(value, part, None)
        return value

    def is_on(self, key: str) -> bool:
        return self.resolved.get(key, self.configured(key)) is True

    def changes(self, settings: Settings) -> Settings:
        """Those of the settings that make a difference."""
        return {
            key: value
            for key, value in settings.items()
            if value != self.configured(key) and (key not in self.resolved or value != self.resolved[key])
        }

    @property
    def undecided(self) -> Settings:
        """Every `auto` switch, off."""
        switches = _mechanics(False) | {"compile": False}
        undecided = {key: value for key, value in switches.items() if self.configured(key) == "auto"}
        if self.config.checkpointed_blocks or self.config.selective_checkpointing:
            undecided["enable_activation_checkpointing"] = True
        return undecided

    @property
    def pins(self) -> Settings:
        """With these, the planner can neither make up for a switch nor refuse it."""
        # A given config that the planner refused has resolved to nothing.
        return (self.resolved or self.undecided) | {"memory_budget": None}

    def beside_graphs(self, settings: Settings) -> Settings:
        """The settings, with CUDA graphs off if they are on and one of these rules them out."""
        ruling_out = _mechanics(True).keys() - _checkpointing(True).keys()
        if self.is_on("cuda_graphs") and any(settings.get(key) is True for key in ruling_out):
            return settings | {"cuda_graphs": False}
        return settings


def changes_result(override: str) -> bool:
    return override.partition("=")[0].strip().partition(".")[0] not in _ONLY_COST


def as_overrides(settings: Settings) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(value)}]"
        return value if isinstance(value, str) else json.dumps(value)

    return [f"{key}={text(value)}" for key, value in settings.items()]


def allocator_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ}


def preset(name: str, given: Given) -> Change:
    if name == "given":
        return Change(PRESETS[name], {})
    # Left to `auto`, a long run would compile, which takes memory, and the planner could refuse the row.
    settings = given.undecided | {"memory_budget": None}
    for group in _savings(given) if name == "memory" else _speed_ups(given):
        with contextlib.suppress(InputError):
            given.check(given.beside_graphs(settings | group))
            settings = given.beside_graphs(settings | group)
    expands = name == "memory" and given.device.type == "cuda" and not _segments_expand()
    return Change(PRESETS[name], settings, _segments(True) if expands else None)


def _savings(given: Given) -> list[Settings]:
    config, on_cpu = given.config, given.device.type == "cpu"
    groups = [_checkpointing(True) | {"selective_checkpointing": False}, _offloading(True)]
    groups.append({"stream_weights": True})
    # optimizer_in_bwd frees gradients only in a step of one micro-batch, which matters when all weights train.
    if config.lora or config.clip_grad_norm is not None:
        groups.append({"micro_batch_tokens": given.longest_row})
    else:
        groups.append({"optimizer_in_bwd": True})
    # On a CPU the library behind these two is resident too, and larger than adapters or one streamed block.
    if config.lora and not (on_cpu and config.fsdp is None):
        groups.append({"lora.quantize_base": "nf4"})
    if not (on_cpu and config.lora) and not _is_narrow(config):
        groups.append(_optimizer(config, "paged_adamw_8bit"))
    if config.fsdp:
        groups += [{"fsdp.sharding": "full"}, {"fsdp.cpu_offload": not on_cpu}]
    return groups


def _speed_ups(given: Given) -> list[Settings]:
    config = given.config
    groups = [_mechanics(False), {"micro_batch_tokens": "auto"}]
    if not ft_memory.missing_compiler(given.device):
        groups.append({"compile": True})
    if config.lora:
        groups.append({"lora.quantize_base": None})
    if _is_narrow(config) or config.optimizer.name == "cpu_offload_adamw":
        groups.append(_optimizer(config, "adamw"))
    if config.fsdp:
        groups.append({"fsdp.sharding": "none", "fsdp.cpu_offload": False})
    return groups


def _mechanics(on: bool) -> Settings:
    return _checkpointing(on) | _offloading(on) | {"stream_weights": on, "optimizer_in_bwd": on}


def _checkpointing(on: bool) -> Settings:
    settings = {"enable_activation_checkpointing": on, "checkpointed_blocks": None}
    return settings if on else settings | {"selective_checkpointing": False}


def _offloading(on: bool) -> Settings:
    return {"enable_activation_offloading": on} | ({} if on else {"offload_with_stream": "auto"})


def _is_narrow(config: Config) -> bool:
    return any(word in config.optimizer.name.lower() for word in ("8bit", "4bit", "fp8"))


def _optimizer(config: Config, name: str) -> Settings:
    """Without the options that only the present optimizer has."""
    own = [key for key in config.optimizer.model_extra or () if key not in ("betas", "eps")]
    return {"optimizer.name": name} | {f"optimizer.{key}": None for key in own}


def _segments_expand() -> bool:
    return "expandable_segments:True" in "".join(allocator_settings().values()).replace(" ", "")


def _segments(expand: bool) -> dict[str, str]:
    """Keeps the allocator's other options. It has never run on a GPU."""
    name, present = next(iter(allocator_settings().items()), (_ALLOCATOR_VARIABLES[0], ""))
    kept = [option for option in present.split(",") if option and "expandable_segments" not in option]
    return {name: ",".join([*kept, f"expandable_segments:{expand}"])}


def _flip(title: str, key: str, group: Callable[[bool], Settings] | None = None) -> Callable[[Given], Change]:
    def change(given: Given) -> Change:
        on = not given.is_on(key)
        return Change(title if on else f"no {title}", group(on) if group else {key: on})

    return change


def _without_lora(config: Config) -> str:
    return "" if config.lora else "This run trains all weights, so it has neither adapters nor a frozen base."


def _minimal_lora(given: Given) -> Change:
    lora = given.config.lora
    if lora and set(lora.targets) == set(_MINIMAL_TARGETS):
        return Change("LoRA on all layers", {"lora.targets": "all"})
    return Change("LoRA on q and v", {"lora.targets": _MINIMAL_TARGETS}, obstacle=_without_lora(given.config))


def _nf4(given: Given) -> Change:
    if given.configured("lora.quantize_base"):
        return Change("no NF4", {"lora.quantize_base": None})
    return Change("NF4", {"lora.quantize_base": "nf4"}, obstacle=_without_lora(given.config))


def _paged_8bit(given: Given) -> Change:
    if given.config.optimizer.name == "paged_adamw_8bit":
        return Change("plain AdamW", _optimizer(given.config, "adamw"))
    return Change("8-bit paged AdamW", _optimizer(given.config, "paged_adamw_8bit"))


def _in_backward(given: Given) -> Change:
    change = _flip("optimizer in backward", "optimizer_in_bwd")(given)
    if change.settings["optimizer_in_bwd"] and not given.config.lora:
        # It saves only in a step of one pass, which `auto` arranges and the pinned size would prevent.
        change.settings["micro_batch_tokens"] = given.config.micro_batch_tokens
    return change


def _single(config: Config) -> str:
    return "" if config.fsdp else "A single-device recipe has no FSDP. Profile its -distributed twin."


def _sharding(other: str, label: str) -> Callable[[Given], Change]:
    def change(given: Given) -> Change:
        present = given.configured("fsdp.sharding")
        alone = (
            "One process has nobody to shard with. Raise --nproc_per_node." if given.processes == 1 else ""
        )
        obstacle = _single(given.config) or alone
        if present == other or (present is None and other == "none"):
            return Change("FSDP full sharding", {"fsdp.sharding": "full"}, obstacle=obstacle)
        return Change(label, {"fsdp.sharding": other}, obstacle=obstacle)

    return change


def _cpu_offload(given: Given) -> Change:
    on_cpu = "The device is the CPU, so there is nowhere to offload to." if given.device.type == "cpu" else ""
    change = _flip("FSDP CPU offload", "fsdp.cpu_offload")(given)
    return change._replace(obstacle=_single(given.config) or on_cpu)


def _expandable_segments(given: Given) -> Change:
    expand, kind = not _segments_expand(), given.device.type
    obstacle = "" if kind == "cuda" else f"It is an option of CUDA's allocator, and the device is {kind}."
    return Change("expandable segments" if expand else "fixed segments", {}, _segments(expand), obstacle)


# Each turns one thing from what the given config has to the opposite.
SWITCHES: dict[str, Callable[[Given], Change]] = {
    "checkpointing": _flip("checkpointing", "enable_activation_checkpointing", _checkpointing),
    "offloading": _flip("offloading", "enable_activation_offloading", _offloading),
    "compile": _flip("compile", "compile"),
    "minimal_lora": _minimal_lora,
    "nf4": _nf4,
    "paged_8bit": _paged_8bit,
    "optimizer_in_bwd": _in_backward,
    "streaming": _flip("streaming", "stream_weights"),
    "fsdp_sharding": _sharding("none", "no FSDP sharding"),
    "fsdp_grad_op": _sharding("grad_op", "FSDP grad_op sharding"),
    "fsdp_cpu_offload": _cpu_offload,
    "expandable_segments": _expandable_segments,
}
