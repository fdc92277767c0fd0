"""torchtune 0.6.1's configs by name, rebuilt from what the name says and a table of the rest."""

import functools
import re
from pathlib import Path
from typing import Any

from ft_recipes.compat.keys import COMPONENT
from ft_recipes.compat.weights import REPOSITORIES
from ft_recipes.settings import yaml_text
from ft_recipes.settings.overrides import apply_override


@functools.cache
def _table() -> dict[str, Any]:
    return yaml_text.parse(Path(__file__).with_name("named.yaml").read_bytes(), "named.yaml")


def config_names() -> list[str]:
    return sorted(name for group in _table()["configs"] for name in group["names"])


def named_tree(name: str) -> dict[str, Any] | None:
    """The config in torchtune's own keys, so that its overrides apply."""
    table = _table()
    group = next((group for group in table["configs"] if name in group["names"]), None)
    if group is None:
        return None
    family, _, rest = name.partition("/")
    *teacher, size = re.findall(r"(?:^|_to_)([\d.]+|mini)", rest)
    method = "qlora" if "qlora" in rest else "lora" if re.search("[ld]ora", rest) else "full"
    tree = _builder("model", "checkpointer", family, size, "" if method == "full" else f"{method}_")
    if teacher:
        family = "llama3_1" if family == "llama3_2" else family
        tree |= _builder("teacher_model", "teacher_checkpointer", family, teacher[0], "")
    if "full_dpo" in rest:
        tree["ref_checkpointer"] = dict(tree["checkpointer"])
    tree["tokenizer"] = {COMPONENT: f"torchtune.models.{family}.tokenizer"}
    traits = [
        "all",
        "full" if method == "full" else "lora",
        *(word for word in table["words"] if word in name),
    ]
    for settings in (*((table["methods"] | table["words"])[trait] for trait in traits), group.get("set", "")):
        for override in settings.split():
            key, _, value = override.partition("=")
            apply_override(tree, f"{table['keys'].get(key, key)}={table['values'].get(value, value)}")
    if "lr_scheduler" in tree:
        tree["lr_scheduler"][COMPONENT] = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
    return tree


def _builder(model: str, checkpointer: str, family: str, size: str, prefix: str) -> dict[str, Any]:
    stem = f"{family}_{size if size == 'mini' else size.replace('.', '_') + 'b'}"
    return {
        model: {COMPONENT: f"torchtune.models.{family}.{prefix}{stem}"},
        # Where torchtune's instructions put the download.
        checkpointer: {"checkpoint_dir": f"/tmp/{REPOSITORIES[stem].partition('/')[2]}"},
    }
