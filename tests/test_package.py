"""The distribution: its package list, its size, its public names, and installation from a wheel or a git URL."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import underglass
from underglass.imaging.metrics import compute_psnr

ROOT = Path(__file__).parent.parent
PACKAGE_DIRECTORIES = [path.parent for path in ROOT.glob("*/__init__.py")]
# The extras, and the two older runtimes that only the environment of `make compat` has.
OPTIONAL_LIBRARIES = ["coremltools", "lpips", "onnxruntime_qnn", "tensorflow", "tflite_runtime", "timm"]
UV = (sys.executable, "-m", "uv", "--quiet")
GIT = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "core.compression=0")
PRINT_MISSING_MODULES = "import sys, importlib.util as u; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"


def list_distributed_files():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("*.pyi"), ROOT / "py.typed"]
    for directory in PACKAGE_DIRECTORIES:
        paths += directory.rglob("[!.]*")
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]


def list_imported_libraries():
    """Return the top-level names that the package imports anywhere, also inside functions."""
    module_names = set()
    for path in list_distributed_files():
        if path.suffix != ".py":
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                module_names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                module_names.add(node.module)
    return sorted({name.partition(".")[0] for name in module_names})


def run_isolated(*arguments, cwd):
    """Run a command without the environment variables that point Python or git at the checkout. Return its stdout."""
    # With PYTHONDONTWRITEBYTECODE, each command would compile PyTorch anew.
    excluded = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    return subprocess.check_output(arguments, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository with one commit of the working tree. It needs none of the checkout's history."""
    directory = tmp_path_factory.mktemp("repository")
    run_isolated(*GIT, "init", "--quiet", cwd=directory)
    run_isolated(*GIT, "--work-tree", ROOT, "add", "--all", cwd=directory)
    run_isolated(*GIT, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "All", cwd=directory)
    run_isolated(*GIT, "reset", "--quiet", "--hard", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def virtual_environment(tmp_path_factory):
    """A virtual environment with the declared dependencies, and no extras."""
    directory = tmp_path_factory.mktemp("environment")
    run_isolated(*UV, "venv", "--python", sys.executable, directory, cwd=directory)
    run_isolated(*UV, "pip", "install", "--python", directory, "--requirements", ROOT / "pyproject.toml", cwd=directory)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def bin_directory(request, repository, virtual_environment, tmp_path):
    """The environment's `bin`, with the package installed from a "wheel" or from a "git" URL."""
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        # As for a release, the wheel is built from the source distribution.
        run_isolated(*UV, "build", "--python", sys.executable, "--out-dir", tmp_path, repository, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    # Without --no-cache, each run would leave another copy of the panels in uv's cache.
    run_isolated(*UV, "pip", "install", "--python", virtual_environment, "--no-cache", source, cwd=tmp_path)
    yield virtual_environment / "bin"
    run_isolated(*UV, "pip", "uninstall", "--python", virtual_environment, "underglass", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bin_directory", "export_format", "graph_route"),
    [("wheel", "tflite", "converted"), ("git", "onnx", "reused")],
    indirect=["bin_directory"],
)
def test_installation_is_complete_and_exports_and_restores(
    bin_directory, export_format, graph_route, trained_panel, validation_pairs, tmp_path
):
    python = bin_directory / "python"
    output = run_isolated(python, "-c", "import underglass; print(*underglass.__path__)", cwd=tmp_path)
    installed_root = Path(output.strip())
    assert installed_root.is_relative_to(bin_directory.parent)
    assert [path for path in list_distributed_files() if not (installed_root / path.relative_to(ROOT)).exists()] == []

    missing_libraries = run_isolated(python, "-c", PRINT_MISSING_MODULES, *list_imported_libraries(), cwd=tmp_path)
    assert missing_libraries.split() == OPTIONAL_LIBRARIES

    program = bin_directory / "underglass"
    # No packed file has the graph of the trained panel's small network.
    source = ("--panel", trained_panel.directory) if graph_route == "converted" else ("--size", "576x320")
    export = ("export", export_format, *source, "--network", "preview", "--precision", "fp32", "--json")
    (result,) = json.loads(run_isolated(program, *export, cwd=tmp_path))
    assert result["faults"] == []
    assert result["description"]["graph_route"] == graph_route
    assert (tmp_path / result["path"]).exists()
    assert (tmp_path / result["report"]).exists()

    capture_path = validation_pairs / "LQ/chelsea.png"
    run_isolated(program, "restore", capture_path, "--faces", "--panel", "toled", "-o", "restored.png", cwd=tmp_path)
    expected = underglass.restore(capture_path, panel="toled", faces=True)
    assert compute_psnr(np.asarray(Image.open(tmp_path / "restored.png")), expected) > 50


def test_pyproject_lists_every_package():
    directories = {path.parent for path in list_distributed_files() if path.name == "__init__.py"}
    expected = sorted(".".join(("underglass", *directory.relative_to(ROOT).parts)) for directory in directories)
    assert sorted(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]) == expected


def test_shipped_panels_fit_in_45_mb():
    assert sum(path.stat().st_size for path in (ROOT / "panels").glob("*/*")) <= 45e6


@pytest.mark.parametrize("name", underglass.__all__)
def test_public_name_loads_and_shadows_no_subpackage(name):
    assert getattr(underglass, name).__name__ == name
    assert name not in {directory.name for directory in PACKAGE_DIRECTORIES}
