"""Fixtures that tests of several packages share. Plain functions are in `helpers.py`.

A test that uses `calibrated_panel` or `trained_panel` is marked slow automatically.
"""

import gc
import os
import shutil
from dataclasses import dataclass
from itertools import islice

import pytest
from filelock import FileLock
from hypothesis import settings
from skimage import data

import underglass
from underglass.cli import main
from underglass.tests.helpers import write_pairs

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
if IS_XDIST_WORKER:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

TINY_RECIPE = """
network = "preview"
checkpoint_seconds = 0
precision = "fp32"
budget = { steps = 150 }
config = { widths = [32, 32], encoder = [0, 1], decoder = [0] }
data = { batch_megapixels = 0.02, batch_repeats = 2 }
optimizer = { learning_rate = 4e-3 }
"""

SLOWEST_TESTS = ("tests/workflows/", "tests/export/", "tests/test_package.py", "tests/bench/", "tests/training/")
"""These run first, so that no worker is left with a slow file at the end."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sort `items`, and mark those that need the calibration fixture as slow, before `-m` selects among them."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST_TESTS))
    for item in items:
        if "calibrated_panel" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Exempt the millions of objects that the imports have created from each later garbage collection."""
    gc.freeze()


@pytest.fixture(scope="session")
def create_shared_directory(tmp_path_factory):
    """A function that returns the directory `name`, which the first worker to ask for it fills by `write_files`."""
    root = tmp_path_factory.getbasetemp()
    if IS_XDIST_WORKER:
        root = root.parent

    def create_directory(name, write_files):
        directory = root / "shared" / name
        completion_marker = root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir(parents=True)
                write_files(directory)
                completion_marker.touch()
        return directory

    return create_directory


@pytest.fixture(scope="session")
def pairs(create_shared_directory):
    """A directory of three 192x128 pairs, whose captures come from `simulate_known_panel`."""
    image_loaders = [data.astronaut, data.coffee, data.immunohistochemistry]
    return create_shared_directory("pairs", lambda directory: write_pairs(directory, image_loaders))


@pytest.fixture(scope="session")
def validation_pairs(create_shared_directory):
    """A directory with a fourth such pair, chelsea.png."""
    return create_shared_directory("unseen", lambda directory: write_pairs(directory, [data.chelsea]))


@pytest.fixture(scope="session")
def calibrated_panel(create_shared_directory, pairs, validation_pairs):
    """A `Panel` that is calibrated on `pairs`, without networks."""

    def calibrate_panel(root):
        options = {"encoding": "linear", "validation": validation_pairs, "steps": 250, "licences": ["Ours."]}
        underglass.calibrate(pairs, root / "known", **options)

    return underglass.Panel.open(create_shared_directory("calibrated", calibrate_panel) / "known")


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    """The path of a TOML recipe for a tiny `preview` network."""
    path = tmp_path_factory.mktemp("recipes") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def trained_panel(create_shared_directory, calibrated_panel, recipe, pairs, validation_pairs):
    """A copy of `calibrated_panel` with float weights from `recipe`."""

    def train_network(root):
        training_data = underglass.Data(pairs=pairs, validation=validation_pairs, credit="scikit-image")
        underglass.train(recipe, panel=calibrated_panel, data=training_data, output=root / "mine", run=root / "run")

    return underglass.Panel.open(create_shared_directory("trained", train_network) / "mine")


@pytest.fixture
def random_vgg(monkeypatch):
    """Give VGG seeded random weights, so that no test downloads 500 MB. The value is the patched loader."""
    import torch
    from torchvision.models import vgg

    def build_random_features(name):
        torch.manual_seed(0)
        layers = vgg.make_layers(vgg.cfgs[{"vgg16": "D", "vgg19": "E"}[name]])
        for layer in layers:
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
        return layers

    monkeypatch.setattr("underglass.model.vgg.load_pretrained_features", build_random_features)
    monkeypatch.setattr("underglass.bench.quality.lpips_metric.load_pretrained_features", build_random_features)
    return build_random_features


@pytest.fixture
def single_test_image(monkeypatch):
    """Verify on one simulated image and no stress set, for tests that are not about the thresholds."""
    from underglass.export.verification import reference

    iter_samples = reference.iter_samples
    monkeypatch.setattr(reference, "iter_stress_patterns", lambda *_: ())
    monkeypatch.setattr(reference, "simulate_stress_pairs", lambda *_: ())
    monkeypatch.setattr(reference, "iter_samples", lambda *arguments: islice(iter_samples(*arguments), 1))


@pytest.fixture
def toled_copy(tmp_path):
    """The directory of a writable copy of the shipped panel `toled`."""
    return shutil.copytree(underglass.Panel.open("toled").directory, tmp_path / "copy")


@dataclass
class CliResult:
    """The outcome of one `underglass` command."""

    exit_code: int
    stdout: str
    stderr: str

    def assert_error(self, *expected_substrings):
        """Assert a non-zero exit code, and that stderr is one error line with all `expected_substrings`."""
        assert self.exit_code != 0
        (line,) = self.stderr.splitlines()
        assert line.startswith("error: ")
        assert all(substring in line for substring in expected_substrings), line


@pytest.fixture
def run_cli(capfd, monkeypatch, tmp_path):
    """A function that runs `underglass` with its arguments, in this process and in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code or 0, *capfd.readouterr())

    return run_command
