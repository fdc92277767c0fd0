"""A build hook: the root project requires its packages by where they lie, so that no index is asked for them."""

import subprocess
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class SiblingRequirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        projects = {
            file.parent.name: tomllib.loads(file.read_text(encoding="utf-8"))["project"]
            for file in sorted(root.glob("packages/*/pyproject.toml"))
        }
        origin = _origin_of_temporary_clone(root)
        urls = {
            name: f"{origin}#subdirectory=packages/{name}" if origin else (root / "packages" / name).as_uri()
            for name in projects
        }
        metadata["dependencies"] = [f"{name} @ {url}" for name, url in urls.items()]
        metadata["optional-dependencies"] = {
            extra: [f"ft-recipes[{extra}] @ {urls['ft-recipes']}"]
            for extra in projects["ft-recipes"]["optional-dependencies"]
        }


def _origin_of_temporary_clone(root: Path) -> str | None:
    """pip deletes its clone, but keeps the wheel of a pinned commit for the next install."""
    if not ((root / ".git").is_dir() and any(part.startswith("pip-") for part in root.parts[-2:])):
        return None

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout.strip()

    url = git("config", "remote.origin.url")
    # A token in the address must not be written into the installed metadata.
    if "://" not in url or (url.startswith("http") and "@" in url) or git("status", "--porcelain"):
        return None
    return f"git+{url}@{git('rev-parse', 'HEAD')}"
