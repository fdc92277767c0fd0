"""The files that ft writes into a result or a checkpoint. Any other there is a user's, and is never deleted."""

import contextlib
import re
from pathlib import Path

_OWN = re.compile(
    r"(adapter_config|ft_adapter|ft_quantized|checkpoint|(generation_|tokenizer_)?config|tokenizer)\.json"
    r"|(video_pre|pre)?processor_config\.json|model\.safetensors\.index\.json|(chat_template|tool_use)\.jinja"
    r"|(adapter_model|(shard-\d+-)?model(-\d+-of-\d+)?|(state|quantized)-\d+)\.safetensors"
)


def is_own(file: Path) -> bool:
    return bool(_OWN.fullmatch(file.name))


def remove_own_files(folder: Path) -> None:
    """And the folder, if that empties it. The settings go first, so that what a crash leaves is not loadable."""
    if folder.is_symlink() or not folder.is_dir():
        return
    for file in sorted(filter(is_own, folder.iterdir()), key=lambda file: file.suffix != ".json"):
        file.unlink()
    remove_own_files(folder / "additional_chat_templates")
    with contextlib.suppress(OSError):
        folder.rmdir()
