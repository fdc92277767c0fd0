"""Builds the C kernels into the wheel, or into the source tree for an editable install. It never fails the install."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        for file, complaint in runpy.run_path(str(root / "build_kernels.py"))["build"]().items():
            if complaint:
                self.app.display_warning(f"{file.name} could not be built:\n{complaint}")
                continue
            build_data["artifacts"].append(file.relative_to(root).as_posix())
            build_data["pure_python"] = False
            # The libraries use nothing of Python's, so one wheel serves every version of it.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
