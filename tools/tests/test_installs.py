"""Installs into empty environments, away from the checkout, while namesakes of every package are on offer."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECTS = {
    file.parent.name: tomllib.loads(file.read_text())["project"]
    for file in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
VERSIONS = {name: project["version"] for name, project in PROJECTS.items()}
UV, PINS = ROOT / "tools" / "uv", ROOT / "requirements.txt"

pytestmark = pytest.mark.xdist_group("installs")


def call(*command, cwd, check=True, **variables):
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Sources:
    """The working tree as a git repository and as wheels, and a folder of namesakes."""

    def __init__(self, folder):
        repository, self.wheels, self.namesakes = folder / "ft", folder / "dist", folder / "namesakes"
        ignored = shutil.ignore_patterns("__pycache__", ".*_cache", "*.so")
        for name in ("packages", "tools"):
            shutil.copytree(ROOT / name, repository / name, ignore=ignored)
        for name in ("pyproject.toml", "README.md", ".gitignore"):
            shutil.copy(ROOT / name, repository)
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "--message=test"]):
            call("git", *arguments, cwd=repository)
        commit = call("git", "rev-parse", "HEAD", cwd=repository).stdout.strip()
        self.url = f"git+{repository.as_uri()}@{commit}"
        call(UV, "build", "--all-packages", "--wheel", f"--out-dir={self.wheels}", cwd=repository)
        self.namesakes.mkdir()
        for name, version in VERSIONS.items():
            for offered in (Version(version).public, "99"):
                self._write_namesake(name, offered)

    def _write_namesake(self, name, version):
        stem = f"{name.replace('-', '_')}-{version}"
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(self.namesakes / f"{stem}-py3-none-any.whl", "w") as wheel:
            for file, text in files.items():
                wheel.writestr(f"{stem}.dist-info/{file}", text)

    def wheel(self, name):
        (file,) = self.wheels.glob(f"{name.replace('-', '_')}-*.whl")
        return file


class Environment:
    def __init__(self, sources, folder, cwd):
        self._sources, self._folder, self.cwd = sources, folder, cwd
        call(UV, "venv", "--clear", "--no-project", f"--python={sys.executable}", folder, cwd=cwd)

    def run(self, program, *arguments, check=True):
        # Every environment lies at the same path, so torch is compiled to bytecode once for all.
        bytecode = str(self._folder.with_name("bytecode"))
        command = [self._folder / "bin" / program, *arguments]
        return call(*command, cwd=self.cwd, check=check, PYTHONPYCACHEPREFIX=bytecode)

    def install(self, installer, *arguments, check=True):
        arguments = ["install", f"--constraint={PINS}", f"--find-links={self._sources.namesakes}", *arguments]
        if installer == "pip":
            self.install("uv", "pip")
            return self.run("pip", *arguments, "--no-compile", check=check)
        return call(UV, "pip", *arguments, f"--python={self._folder}", cwd=self.cwd, check=check)

    def ours(self):
        listing = call(UV, "pip", "list", "--format=json", f"--python={self._folder}", cwd=self.cwd).stdout
        return {each["name"]: each["version"] for each in json.loads(listing) if each["name"] in VERSIONS}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture
def environment(sources, tmp_path):
    folder = sources.wheels.with_name("environment")
    yield Environment(sources, folder, tmp_path)
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", PROJECTS)
def test_siblings_are_required_at_a_version_that_no_public_index_can_hold(name):
    project = PROJECTS[name]
    assert Version(project["version"]).local
    groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    for requirement in (Requirement(line) for group in groups for line in group):
        if requirement.name.startswith("ft"):
            assert str(requirement.specifier) == f"=={VERSIONS[requirement.name]}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("name", ["ft-distributed", "ft-kernels", "ft-memory", "ft-models", "ft-peft"])
def test_a_component_installs_alone_and_runs_its_readme(sources, environment, name, source):
    readme = (ROOT / "packages" / name / "README.md").read_text()
    extras = re.search(rf"pip install '?\./packages/{name}(\[.*?\])?", readme)[1] or ""
    url = sources.wheel(name).as_uri() if source == "wheel" else f"{sources.url}#subdirectory=packages/{name}"
    environment.install("uv", f"{name}{extras} @ {url}")
    assert environment.ours() == {name: VERSIONS[name]}

    (environment.cwd / "example.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    launcher = ["torchrun", "--standalone", "--nproc_per_node=2"] if name == "ft-distributed" else ["python"]
    assert environment.run(*launcher, "example.py").stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_the_product_installs_with_one_command_and_trains(
    sources, environment, base_settings, train, finished, installer, source
):
    if installer == "pip":  # It would unpack gigabytes that uv only links.
        environment.install("uv", "torch", "bitsandbytes", "pyarrow")
    wanted = sources.wheels.glob("*.whl") if source == "wheels" else [f"ft[gguf] @ {sources.url}"]
    environment.install(installer, *wanted)
    assert environment.ours() == VERSIONS

    assert VERSIONS["ft-cli"] in environment.run("ft", "--version").stdout
    environment.run("ft", "run", "lora-single", *base_settings, "output_dir=run")
    finished(environment.cwd / "run").assert_same_training(train())
    assert finished(environment.cwd / "run").summary["settings"]["kernels"]
    if source == "git":
        # pip keeps this wheel, so it must not point into the clone that pip has deleted.
        program = "import gguf, importlib.metadata as m; print(*m.requires('ft'))"
        assert "/pip-" not in environment.run("python", "-c", program).stdout


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_missing_sibling_stops_the_install_though_a_namesake_is_offered(sources, environment, installer):
    others = [sources.wheel(name) for name in VERSIONS if name != "ft-peft"]
    done = environment.install(installer, "--dry-run", *others, check=False)
    assert done.returncode
    assert f"ft-peft=={VERSIONS['ft-peft']}" in done.stderr

    environment.install(installer, "--no-index", "ft-peft")
    assert environment.ours() == {"ft-peft": "99"}, "the namesakes were not on offer"
