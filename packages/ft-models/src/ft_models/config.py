"""Reading the architecture from config.json."""

from pathlib import Path

from ft_models.checkpoint.hub import read_json
from ft_models.decoder.config import ModelConfig
from ft_models.decoder.reading import read_native_config
from ft_models.decoder.settings import NotNative
from ft_models.errors import ModelError
from ft_models.foreign import ForeignConfig, read_foreign_config

__all__ = ["ModelConfig", "read_config"]


def read_config(folder: str | Path) -> ModelConfig | ForeignConfig:
    """Read `folder`/config.json. What the native decoder would not compute faithfully goes to transformers."""
    path = Path(folder) / "config.json"
    values = read_json(path)
    try:
        return read_native_config(values)
    except NotNative as error:
        reason = str(error)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    return read_foreign_config(Path(folder), reason)
