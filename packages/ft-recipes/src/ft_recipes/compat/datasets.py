"""torchtune's dataset builders, as entries of `dataset`."""

from typing import Any, NamedTuple

from ft_recipes.compat.keys import Keys
from ft_recipes.paths import user_path
from ft_recipes.settings.dataset import DatasetConfig, row_length
from ft_recipes.settings.migration import IMPLIED


class _Builder(NamedTuple):
    format: str
    source: str | None = None
    columns: dict[str, str] | None = None
    defaults: dict[str, Any] | None = None


_ALPACA = {"train_on_input": True}
_PAIR = {"input": "input", "output": "output"}
_BUILDERS = {
    "alpaca_dataset": _Builder("instruct", "tatsu-lab/alpaca", defaults=_ALPACA),
    "alpaca_cleaned_dataset": _Builder("instruct", "yahma/alpaca-cleaned", defaults=_ALPACA),
    "instruct_dataset": _Builder("instruct", columns=_PAIR),
    "grammar_dataset": _Builder("instruct", "liweili/c4_200m", _PAIR),
    "samsum_dataset": _Builder("instruct", "Samsung/samsum", {"input": "dialogue", "output": "summary"}),
    "vqa_dataset": _Builder("instruct", columns=_PAIR),
    "chat_dataset": _Builder("chat"),
    "slimorca_dataset": _Builder("sharegpt", "Open-Orca/SlimOrca-Dedup"),
    "the_cauldron_dataset": _Builder("chat", "HuggingFaceM4/the_cauldron", {"messages": "texts"}),
    "llava_instruct_dataset": _Builder(
        "sharegpt",
        "liuhaotian/LLaVA-Instruct-150K",
        defaults={"data_files": "llava_instruct_150k.json", "image_dir": "coco/train2017/"},
    ),
    "preference_dataset": _Builder("preference"),
    "hh_rlhf_helpful_dataset": _Builder("preference", "RLHFlow/HH-RLHF-Helpful-standard"),
    "stack_exchange_paired_dataset": _Builder(
        "preference",
        "lvwerra/stack-exchange-paired",
        {"input": "question", "chosen": "response_j", "rejected": "response_k"},
        {"data_dir": "data/rl"},
    ),
    "text_completion_dataset": _Builder("text", columns={"text": "text"}),
    "cnn_dailymail_articles_dataset": _Builder(
        "text", "ccdv/cnn_dailymail", {"text": "article"}, {"subset": "3.0.0"}
    ),
    "wikitext_dataset": _Builder(
        "text", "EleutherAI/wikitext_document_level", {"text": "page"}, {"subset": "wikitext-103-v1"}
    ),
}
_ROLES = {"prompt": "input", "image": "images", "texts": "messages"}
_FILE_KINDS = ("json", "csv", "parquet", "text")


def translate_datasets(config: Keys, *, has_limit: bool) -> dict[str, Any]:
    """`has_limit` says that max_seq_len is set."""
    settings = {}
    for key in ("dataset", "dataset_val"):
        # torchtune concatenates a list, as ft does with entries that have no weights.
        if entries := [
            entry for dataset in config.sections(key) for entry in _entries(dataset, key, has_limit)
        ]:
            settings[key] = entries if len(entries) > 1 else entries[0]
    return settings


def _entries(dataset: Keys, key: str, has_limit: bool) -> list[dict[str, Any]]:
    if "path" in dataset:  # ft's own key. The builder's ways suit its own rows, not these.
        return [dataset.renamed(new_system_prompt="system_prompt") | dataset.rest()]
    builder = _BUILDERS.get(dataset.kind) if dataset.component else _Builder("auto")
    if builder is None:
        dataset.refuse_component(f"Write the rows to a file, and name it with {key}.path=FILE")
        return []
    if dataset.kind.startswith("alpaca"):
        dataset.differs(
            "", "the user turn is the instruction and its input, without Alpaca's preamble and headings"
        )
    dataset.refuse_unless(
        "filter_fn", None, f"ft runs no code from a config. Filter the rows into a file for {key}.path"
    )
    dataset.refuse_unless("add_eos", True, "each text is given an end token. Remove it")
    dataset.refuse_unless("max_seq_len", None, "set tokenizer.max_seq_len instead, and remove this")
    dataset.differs_unless("split_across_pack", True, "a packed text that is longer than a row is split")

    entry = {"format": builder.format} | (builder.defaults or {}) | _columns(dataset, builder)
    entry |= dataset.renamed(name="subset", new_system_prompt="system_prompt")
    entry |= dataset.renamed(**{name: name for name in DatasetConfig.model_fields})
    entry = {name: value for name, value in entry.items() if value is not None}
    if builder.format == "text" and has_limit and entry.get("packed"):
        dataset.differs("packed", "a long text is split, where torchtune cuts it off")
    elif builder.format == "text" and has_limit:
        entry.setdefault("truncate_texts", IMPLIED)
    elif builder.format == "text":
        dataset.differs("", f"without tokenizer.max_seq_len, a text is split every {row_length(None)} tokens")
    elif builder.format != "auto":
        entry.setdefault("keep_empty_answers", IMPLIED)
    return _with_source(dataset, str(dataset.take("source") or builder.source or ""), entry, key)


def _columns(dataset: Keys, builder: _Builder) -> dict[str, Any]:
    given = dataset.section("column_map").rest()
    columns = (builder.columns or {}) | {_ROLES.get(role, role): column for role, column in given.items()}
    columns |= dataset.renamed(column="text", conversation_column="messages")
    # ft tells the two styles apart by each turn's keys.
    if dataset.take("conversation_style") not in (None, "sharegpt", "openai"):
        dataset.refuse("conversation_style", "it must be sharegpt or openai")
    if dataset.kind.startswith("alpaca") and columns:
        columns.setdefault("instruction", "instruction")
    return {"column_map": columns} if columns else {}


def _with_source(dataset: Keys, source: str, entry: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not source:
        dataset.refuse("source", f"it is missing. Name a hub dataset, or a file with {key}.path=FILE")
        return []
    if source not in _FILE_KINDS and not user_path(source).is_dir():
        # ft's own default for held-out rows is another split.
        return [{"path": source, **({"split": "train"} if key == "dataset_val" else {}), **entry}]

    split = entry.pop("split", "train")
    folder = entry.pop("data_dir", None)
    files = entry.pop("data_files", None)
    entry.pop("subset", None)
    if isinstance(files, dict) and str(split) in files:
        files = files[str(split)]
    elif split != "train" or isinstance(files, dict):
        dataset.refuse(
            "split", f"files are read whole, so {split} cannot be taken. To hold rows out, use val_fraction"
        )
        return []
    if source == "text":
        dataset.differs("source", "a text file is one document, not a row for each line")
    start = [str(part) for part in (None if source in _FILE_KINDS else source, folder) if part]
    if not files and not start:
        dataset.refuse("data_files", f"source: {source} needs it. Name the files")
        return []
    names = files if isinstance(files, list) else [files or ""]
    if any("://" in str(name) for name in names):
        dataset.refuse("data_files", "ft reads files on this computer. Download them, and name their paths")
        return []
    return [{"path": str(user_path(".").joinpath(*start, str(name))), **entry} for name in names]
