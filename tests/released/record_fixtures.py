"""Write the files in `fixtures/` with the code of earlier commits. No test runs this script.

The stored files are never regenerated with later code: a new format version gets new files beside them.
Extract a commit with `git archive COMMIT | tar -x -C /tmp/COMMIT/underglass`, then run one step, in this order:

    PYTHONPATH=/tmp/e702670 python -P record_fixtures.py panel_v1
    PYTHONPATH=/tmp/d518f66 python -P record_fixtures.py panel_v2
    PYTHONPATH=/tmp/0292c3c python -P record_fixtures.py networks
    PYTHONPATH=/tmp/0292c3c python -P record_fixtures.py expected
    PYTHONPATH=/tmp/0292c3c python -P record_fixtures.py archive
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from safetensors.numpy import load_file
from scipy import ndimage

import underglass

FIXTURES = Path(__file__).resolve().parent / "fixtures"
SENSOR_SHAPE = (64, 64)
CHECKPOINT_STEP = 4


def write_pairs():
    """Write two pairs of random rectangles. The capture is a blurred, dimmed copy of the reference."""
    for seed in range(2):
        generator = np.random.default_rng(seed)
        reference = np.full((*SENSOR_SHAPE, 3), 100, np.uint8)
        for top, left, height, width in generator.integers(0, 56, (16, 4)):
            reference[top : top + height // 2 + 4, left : left + width // 2 + 4] = generator.integers(20, 240, 3)
        capture = 0.7 * ndimage.gaussian_filter(reference.astype(float), (0.7, 1.5, 0)) + 8
        for side, pixels in (("HQ", reference), ("LQ", np.rint(capture).astype(np.uint8))):
            (FIXTURES / "pairs" / side).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(FIXTURES / "pairs" / side / f"{seed}.png", optimize=True)


def write_panel(name):
    """Write a panel model and float weights of `photo` into the directory `name`."""
    # After a single step the tensors have few distinct values, so they compress well.
    panel = underglass.calibrate("pairs", name, encoding="linear", steps=1, licences=["Test data."])
    recipe = Path("photo.toml")
    recipe.write_text((FIXTURES / "recipe.toml").read_text().replace('"preview"', '"photo"'))
    underglass.train(recipe, panel=panel, data=underglass.Data(pairs="pairs"))
    copy_files(name, "*.safetensors")


def record_panel_v1():
    """Write the pairs and a panel model of format version 1."""
    write_pairs()
    shutil.copytree(FIXTURES / "pairs", "pairs", dirs_exist_ok=True)
    write_panel("panel_v1")


def record_panel_v2():
    """Write a panel model of format version 2."""
    write_panel("panel_v2")


def record_networks():
    """Write a checkpoint, the quantized weights that the resumed run leads to, and one export per format."""

    def raise_interrupt(_, status):
        if status.startswith(f"step {CHECKPOINT_STEP}"):
            raise KeyboardInterrupt

    data = underglass.Data(pairs="pairs")
    with suppress(KeyboardInterrupt):
        underglass.train("recipe.toml", panel="panel_v2", data=data, run="run", on_progress=raise_interrupt)
    copy_files("run", "checkpoint.safetensors")
    weights_path = underglass.train("recipe.toml", panel="panel_v2", data=data, run="run")
    (FIXTURES / "expected").mkdir(exist_ok=True)
    np.save(FIXTURES / "expected/resumed_stem_weight.npy", load_file(weights_path)["stem.second.weight"])
    underglass.quantize_weights("preview", panel="panel_v2", data=data, steps=2)
    results = underglass.pack_panel("panel_v2", networks=["preview"], pairs="pairs")
    copy_files("panel_v2", "preview*")
    copy_files("panel_v2", "scores.json")
    exporters = {"fp16": underglass.export_tflite, "int8": underglass.export_onnx, "w8": underglass.export_coreml}
    for precision, export in exporters.items():
        (result,) = export(["panel_v2"], networks=["preview"], precisions=[precision], output="exports")
        results.append(result)
        copy_files("exports", Path(result.path).name)
    assert not any(result.faults for result in results), [result.faults for result in results]


def record_expected():
    """Write the images and scores that the stored files give."""
    reference = np.asarray(Image.open("pairs/HQ/0.png"))
    images = {f"simulated_{name}": underglass.Simulator(name)(reference) for name in ("panel_v1", "panel_v2")}
    images["restored_int8"] = underglass.restore("pairs/LQ/0.png", panel="panel_v2", network="preview")
    (fp16_path,) = Path("exports").glob("*.tflite")
    images["restored_fp16"] = underglass.restore("pairs/LQ/0.png", panel="panel_v2", model=fp16_path)
    for name, pixels in images.items():
        Image.fromarray(pixels).save(FIXTURES / "expected" / f"{name}.png", optimize=True)
    scores = {}
    for path in (Path("panel_v2/preview-int8.tflite"), *sorted(Path("exports").iterdir())):
        result = underglass.verify(path, panel="panel_v2", pairs="pairs")
        check = result.checks[0]
        scores[path.as_posix()] = {"pytorch": round(check.pytorch, 3), "file": round(check.file, 3)}
    (FIXTURES / "expected/verify_psnr.json").write_text(json.dumps(scores) + "\n")


def record_archive():
    """Move the model files, several MB of mostly constant tensors, into `models.tar.xz`."""
    with tarfile.open(FIXTURES / "models.tar.xz", "w:xz") as archive:
        for directory in ("panel_v1", "panel_v2", "run", "exports"):
            archive.add(directory)
            shutil.rmtree(FIXTURES / directory)


def copy_files(directory, pattern):
    """Copy the entries of `directory` that match `pattern` to the same path under `fixtures/`."""
    (FIXTURES / directory).mkdir(exist_ok=True)
    for path in Path(directory).glob(pattern):
        copy = shutil.copytree if path.is_dir() else shutil.copyfile
        copy(path, FIXTURES / path)


if __name__ == "__main__":
    # Paths are relative to a temporary copy, so that the stored headers contain no absolute path.
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
        globals()[f"record_{sys.argv[1]}"]()
