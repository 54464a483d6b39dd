"""Plain functions that tests of several packages share. Fixtures are in `conftest.py`."""

import os

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage


def save_image(path, pixels, **pillow_options):
    """Write the array `pixels` to `path` with Pillow, creating its directory. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **pillow_options)
    return path


def require_tool(is_installed, tool_name):
    """Skip the test unless `is_installed`. With UNDERGLASS_ALL_TOOLS set, as in CI, fail it instead."""
    if is_installed:
        return
    if os.environ.get("UNDERGLASS_ALL_TOOLS"):
        pytest.fail(f"{tool_name} is not installed")
    pytest.skip(f"{tool_name} is not installed")


def simulate_known_panel(scene, seed):
    """Return a capture of `scene` through a panel model that shares no code with the product.

    The model applies blur, haze, shading and photon noise (seeded by `seed`). Images are (H, W, 3) uint8, linear.
    """
    linear_rgb = scene / 255
    core = ndimage.gaussian_filter(linear_rgb, (0.7, 1.8, 0), mode="nearest") * [0.5, 0.45, 0.35]
    haze = ndimage.gaussian_filter(linear_rgb, (14, 14, 0), mode="constant") * 0.25
    signal = (core + haze) * np.linspace(0.9, 1.1, scene.shape[1])[:, None]
    noise = np.random.default_rng(seed).standard_normal(scene.shape) * np.sqrt(1e-5 + 1e-4 * signal)
    return np.rint((signal + noise).clip(0, 1) * 255).astype(np.uint8)


def write_pairs(output_directory, image_loaders):
    """Write a 192x128 pair for each `skimage.data` function in `image_loaders`. Return `output_directory`."""
    for seed, load_image in enumerate(image_loaders):
        scene = np.asarray(Image.fromarray(load_image()).resize((192, 128)))
        file_name = f"{load_image.__name__}.png"
        save_image(output_directory / "HQ" / file_name, scene)
        save_image(output_directory / "LQ" / file_name, simulate_known_panel(scene, seed))
    return output_directory
