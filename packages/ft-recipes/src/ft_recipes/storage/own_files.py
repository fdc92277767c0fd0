"""The files that ft writes into a result or a checkpoint. Any other there is a user's, and is never deleted."""

import contextlib
import re
from pathlib import Path

_IN_A_RESULT = re.compile(
    r"(adapter_config|ft_(adapter|quantized|training)|(generation_|tokenizer_)?config|tokenizer)\.json"
    r"|(video_pre|pre)?processor_config\.json|model\.safetensors\.index\.json|(chat_template|tool_use)\.jinja"
    r"|(adapter_model|model(-\d+-of-\d+)?|quantized-\d+)\.safetensors"
)
_TEMPLATES = "additional_chat_templates"
_IN_A_CHECKPOINT = re.compile(r"checkpoint\.json|(state-\d+|shard-\d+-model-\d+-of-\d+)\.safetensors")


def is_own(file: Path) -> bool:
    return bool(_IN_A_RESULT.fullmatch(file.name) or _IN_A_CHECKPOINT.fullmatch(file.name))


def is_only_a_result(folder: Path) -> bool:
    files = [path for path in folder.glob("*") if path.name != _TEMPLATES] + [*folder.glob(f"{_TEMPLATES}/*")]
    return all(file.is_file() and _IN_A_RESULT.fullmatch(file.name) for file in files)


def remove_result(folder: Path) -> None:
    if not folder.is_symlink():
        _remove(folder / _TEMPLATES, _IN_A_RESULT)
        _remove(folder, _IN_A_RESULT)


def remove_checkpoint(folder: Path) -> None:
    """Of one that the user has moved away and linked back, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
    _remove(folder, _IN_A_CHECKPOINT)


def _remove(folder: Path, names: re.Pattern[str]) -> None:
    """And the folder, if that empties it. The settings go first, so that what a crash leaves is not loadable."""
    own = [file for file in folder.glob("*") if names.fullmatch(file.name)]
    for file in sorted(own, key=lambda file: file.suffix != ".json"):
        file.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()
