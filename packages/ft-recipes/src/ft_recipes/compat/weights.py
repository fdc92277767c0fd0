"""From a checkpointer's folder to a model in Hugging Face layout."""

import re
from pathlib import Path

from ft_recipes.compat.keys import Keys
from ft_recipes.paths import user_path

# What torchtune's configs have their users download, by the name of the model's builder.
REPOSITORIES = {
    **{f"llama2_{size}b": f"meta-llama/Llama-2-{size}b-hf" for size in (7, 13, 70)},
    **{f"code_llama2_{size}b": f"meta-llama/CodeLlama-{size}b-hf" for size in (7, 13, 70)},
    **{f"llama3_{size}b": f"meta-llama/Meta-Llama-3-{size}B-Instruct" for size in (8, 70)},
    **{f"llama3_1_{size}b": f"meta-llama/Meta-Llama-3.1-{size}B-Instruct" for size in (8, 70, 405)},
    **{f"llama3_2_{size}b": f"meta-llama/Llama-3.2-{size}B-Instruct" for size in (1, 3)},
    **{f"llama3_2_vision_{size}b": f"meta-llama/Llama-3.2-{size}B-Vision-Instruct" for size in (11, 90)},
    "llama3_3_70b": "meta-llama/Llama-3.3-70B-Instruct",
    "mistral_7b": "mistralai/Mistral-7B-v0.1",
    **{f"gemma_{size}b": f"google/gemma-{size}b" for size in (2, 7)},
    **{f"gemma2_{size}b": f"google/gemma-2-{size}b" for size in (2, 9, 27)},
    "phi3_mini": "microsoft/Phi-3-mini-4k-instruct",
    "phi4_14b": "microsoft/phi-4",
    **{f"qwen2_{size}b".replace(".", "_"): f"Qwen/Qwen2-{size}B-Instruct" for size in (0.5, 1.5, 7)},
    **{
        f"qwen2_5_{size}b{builder}".replace(".", "_"): f"Qwen/Qwen2.5-{size}B{published}"
        for size in (0.5, 1.5, 3, 7, 14, 32, 72)
        for builder, published in (("", "-Instruct"), ("_instruct", "-Instruct"), ("_base", ""))
    },
}
_BY_FOLDER = {repository.partition("/")[2]: repository for repository in REPOSITORIES.values()}
_PUBLISHED_FILE = re.compile(
    r"(model|pytorch_model)(-[\d{}]+-of-[\d{}]+)?\.(safetensors|bin)|consolidated(\.\d+)?\.pth"
)


def repository_of(builder: str) -> str | None:
    return REPOSITORIES.get(re.sub(r"^q?lora_", "", builder))


def published_as(model: str | None) -> str | None:
    """The hub id of a model, if its name or its folder's is a known one."""
    return _BY_FOLDER.get(Path(model or "").name)


def read_folder(checkpointer: Keys, *, replaced: bool = False) -> Path | None:
    """The folder of the weights. Meta's own format lies in `original`, inside Hugging Face's.

    Where an override has `replaced` the weights, it does not matter whether ft could read them.
    """
    if checkpointer.component and not checkpointer.kind and not replaced:
        checkpointer.refuse_component("Name the model with model=FOLDER")
    for key in ("recipe_checkpoint", "adapter_checkpoint"):
        checkpointer.refuse_unless(key, None, "torchtune's training state cannot be resumed. Set it to null")
    checkpointer.refuse_unless("safe_serialization", True, "ft writes safetensors only. Remove it")
    checkpointer.take("model_type")  # config.json says it.
    given, files = checkpointer.take("checkpoint_dir"), checkpointer.take("checkpoint_files") or []
    if replaced:
        files = []
        checkpointer.rest()
    if given is None:
        return None
    folder = user_path(str(given)).absolute()
    names = [files.get("filename_format")] if isinstance(files, dict) else files
    index = _read_index(folder)
    for name in map(str, names if isinstance(names, list) else [names]):
        if not _PUBLISHED_FILE.fullmatch(name) and name.partition("{")[0] not in index:
            checkpointer.refuse(
                "checkpoint_files",
                f"ft reads a folder's own safetensors files, not {name}. "
                "Save these weights in Hugging Face layout, and name them with model=FOLDER",
            )
            break
    return folder.parent if folder.name == "original" else folder


def _read_index(folder: Path) -> str:
    try:
        return (folder / "model.safetensors.index.json").read_text(errors="replace")
    except (OSError, ValueError):
        return ""


def choose_model(checkpointer: Keys, folder: Path | None, builder: str) -> str | None:
    """The folder if ft can read it. The hub stands in only for a folder that bears a published model's name."""
    if folder is None:
        return repository_of(builder)
    repository, built = published_as(str(folder)), repository_of(builder)
    if repository and built and _size(repository) != _size(built):
        checkpointer.refuse(
            "checkpoint_dir", f"it names {repository}, and the model's builder is {builder}. Change both"
        )
    if repository is None or _holds_safetensors(folder):
        return str(folder)
    checkpointer.differs(
        "checkpoint_dir", f"{folder} has no safetensors weights, so {repository} is downloaded"
    )
    return repository


def _holds_safetensors(folder: Path) -> bool:
    try:
        return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    except OSError:
        return False


def _size(repository: str) -> list[str]:
    return re.findall(r"-([\d.]+)b\b", repository.lower())
