"""What an image becomes for a vision model: text in its row, and pixels from the model's own processor."""

import dataclasses
import functools
import hashlib
import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft_models.checkpoint.hub import read_json
from ft_models.errors import ModelError

# The processors that use Pillow: transformers' others need torchvision.
_PROCESSORS = {
    "idefics3": "Idefics3ImageProcessorPil",
    "smolvlm": "SmolVLMImageProcessorPil",
    "mllama": "MllamaImageProcessorPil",
}
VISION_TYPES = tuple(_PROCESSORS)
_NESTED, _FLAT = "processor_config.json", "preprocessor_config.json"
_FILES = (_NESTED, _FLAT, "video_preprocessor_config.json")
_FENCE = "<fake_token_around_image>"
# SmolVLM has tokens for naming the tiles of a grid up to this wide.
_MOST_TILES_A_SIDE = 6


@dataclass(frozen=True)
class ImageTokens:
    model_type: str
    # The processor's files, as one JSON object by their names.
    files: str = dataclasses.field(repr=False)
    # The side of the square of pixels that becomes one token. None where images take no room in the text.
    token_pixels: int | None

    @property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image."""
        return "<image>" if self.token_pixels else "<|image|>"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(dataclasses.astuple(self)).encode()).hexdigest()

    def expand(self, width: int, height: int) -> str:
        """The text that takes the placeholder's place for an image of this size."""
        processor = _processor(self)
        if not self.token_pixels:
            return self.placeholder
        tile = self.placeholder * (processor.max_image_size["longest_edge"] // self.token_pixels) ** 2
        rows, columns = _grid(self, width, height)
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{_FENCE}<global-img>{tile}{_FENCE}"

    def pixels(self, path: str | Path) -> Any:
        """The processor's tensors for one image, as a batch of one row with one image."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
                if image.has_transparency_data:  # Dropping it would leave black ink on black.
                    white = Image.new("RGBA", image.size, "white")
                    image = Image.alpha_composite(white, image.convert("RGBA"))
                image = image.convert("RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise OSError(
                f"The image {path} cannot be read ({error}). Restore it, or remove its row."
            ) from error
        return _processor(self)(images=[[image]], return_tensors="pt")

    def with_size(self, longest_edge: int) -> "ImageTokens":
        """For images scaled to this many pixels along their longer side, before they are cut into tiles."""
        if not self.token_pixels:
            raise ModelError(f"a {self.model_type} model gives every image the same number of tiles")
        tile = _processor(self).max_image_size["longest_edge"]
        sizes = [tile * count for count in range(1, _MOST_TILES_A_SIDE + 1)]
        if longest_edge not in sizes:
            raise ModelError(f"this model's tiles make it one of {', '.join(map(str, sizes))}")
        files = json.loads(self.files)
        _settings(files).update(size={"longest_edge": longest_edge}, do_resize=True, do_image_splitting=True)
        return dataclasses.replace(self, files=json.dumps(files))

    def save(self, folder: str | Path) -> None:
        """Write the processor's files, so that the result sees images as it did in training."""
        for name, content in json.loads(self.files).items():
            (Path(folder) / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_image_tokens(folder: Path, config: Any) -> ImageTokens:
    """`config` is transformers'. A folder without a processor still serves rows without images."""
    files = {name: read_json(folder / name) for name in _FILES if (folder / name).exists()}
    side = None if config.model_type == "mllama" else config.vision_config.patch_size * config.scale_factor
    return ImageTokens(config.model_type, json.dumps(files), side)


def _settings(files: dict[str, Any]) -> dict[str, Any]:
    settings = files.get(_NESTED, {}).get("image_processor", files.get(_FLAT))
    if not isinstance(settings, dict):
        raise ModelError(f"The model has no {_FLAT}, which says how to prepare images. Download it again.")
    return settings


def processor_class(model_type: str) -> Any:
    # From its own module: at the top level, transformers 5.17 wrongly asks for torchvision.
    module = importlib.import_module(f"transformers.models.{model_type}.image_processing_pil_{model_type}")
    return getattr(module, _PROCESSORS[model_type])


@functools.lru_cache(maxsize=8)
def _processor(tokens: ImageTokens) -> Any:
    settings = _settings(json.loads(tokens.files))
    try:
        return processor_class(tokens.model_type).from_dict(settings)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"The model's {_FLAT} cannot be used ({error}). Download it again.") from error


@functools.lru_cache(maxsize=4096)
def _grid(tokens: ImageTokens, width: int, height: int) -> tuple[int, int]:
    """Rows and columns of tiles, besides the overview of the whole image."""
    from PIL import Image

    processor = _processor(tokens)
    edge = processor.size.get("longest_edge") if processor.do_resize else None
    if edge and edge % processor.max_image_size["longest_edge"] == 0:
        return processor.get_number_of_image_patches(height, width, {})[1:]
    # For other settings that count is not always what the processor then does.
    result = processor(images=[[Image.new("RGB", (width, height))]], return_row_col_info=True)
    return result["rows"][0][0], result["cols"][0][0]
