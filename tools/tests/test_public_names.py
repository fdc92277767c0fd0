"""The command uses only what any other program may, and the import contracts miss no cycle."""

import ast
import graphlib
import importlib
from pathlib import Path

import grimp
import pytest

PACKAGES = Path(__file__).parents[2] / "packages"
LIBRARIES = ("ft_distributed", "ft_kernels", "ft_memory", "ft_models", "ft_peft", "ft_recipes")


def private_names(code):
    """Those that the code takes from a library of ft, and that no `__all__` there lists."""
    used = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            used += [(node.module, name.name) for name in node.names]
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.value, ast.Name)
            and node.value.id in LIBRARIES
        ):
            used.append((node.value.id, node.attr))

    def is_public(module, name):
        found = importlib.import_module(module)
        subpackage = Path(found.__file__).parent / name / "__init__.py"
        return name in getattr(found, "__all__", ()) or (
            subpackage.exists() and "__all__" in subpackage.read_text()
        )

    return [
        f"{module}.{name}"
        for module, name in used
        if module.startswith(LIBRARIES) and not is_public(module, name)
    ]


def test_the_command_uses_public_names_only():
    code = "\n".join(file.read_text(encoding="utf-8") for file in PACKAGES.glob("ft-cli/src/**/*.py"))
    assert private_names(code) == []
    assert private_names("from ft_recipes.runs.run import Run") == ["ft_recipes.runs.run.Run"]


@pytest.mark.parametrize("package", ["ft_cli", *LIBRARIES])
def test_no_module_is_in_an_import_cycle(package):
    """The contract compares siblings, so it misses a module that imports from its own package's `__init__`."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 5
