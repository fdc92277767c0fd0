"""A package's tests use only what may be installed with it, so a component's pass without its siblings."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMPONENTS = {"ft_distributed", "ft_memory", "ft_models", "ft_peft"}
PACKAGES = COMPONENTS | {"ft_cli", "ft_kernels", "ft_recipes"}
FORBIDDEN = {name: PACKAGES - {name} for name in COMPONENTS} | {
    "ft_recipes": {"ft_cli"},
    "ft_kernels": {"ft_cli", "ft_recipes"},  # The components' references are what kernels are tested against.
}


def packages_named(tree):
    """Strings count too, since a test may import in a script that it starts, or patch by a dotted name."""
    return PACKAGES & set(re.findall(r"\w+", ast.unparse(tree)))


def packages_used(tree, fixtures):
    """Those that the code names, and those of every shared fixture or helper that it reaches."""
    # The file's own functions hide shared ones of the same name.
    seen = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    used, waiting = set(), [tree]
    while waiting:
        used |= packages_named(code := waiting.pop())
        names = {getattr(node, "arg", None) or getattr(node, "id", None) for node in ast.walk(code)}
        waiting += [fixtures[name] for name in names & fixtures.keys() - seen]
        seen |= names
    return used


@pytest.fixture(scope="module")
def shared_fixtures():
    """The functions and classes of the files that pytest loads for every package, by name."""
    fixtures = {}
    for file in (ROOT / "conftest.py", *ROOT.glob("tools/fixtures/*.py")):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                fixtures[node.name] = node
            else:
                assert not packages_named(node), f"{file}:{node.lineno}: import ft's packages in a fixture"
    return fixtures


@pytest.mark.parametrize("package", sorted(FORBIDDEN))
def test_a_packages_tests_use_no_sibling_and_nothing_above(package, shared_fixtures):
    files = list((ROOT / "packages" / package.replace("_", "-") / "tests").rglob("*.py"))
    used = {file: packages_used(ast.parse(file.read_bytes()), shared_fixtures) for file in files}

    assert any(package in names for names in used.values())
    assert not {str(file): wrong for file, names in used.items() if (wrong := names & FORBIDDEN[package])}


@pytest.mark.parametrize("code", ["def test(train): ...", "def test():\n    from ft_recipes import Run"])
def test_a_use_through_a_shared_fixture_or_inside_a_test_is_found(code, shared_fixtures):
    assert "ft_recipes" in packages_used(ast.parse(code), shared_fixtures)
