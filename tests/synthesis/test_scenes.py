"""The generated training scenes, and the simulation of JPEG compression."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from underglass.core.geometry import Size
from underglass.model.tensors import to_pixels, to_tensor
from underglass.synthesis.dead_leaves import draw_dead_leaves, generate_tiles
from underglass.synthesis.graphics import sample_graphic_scene
from underglass.synthesis.jpeg import simulate_jpeg
from underglass.synthesis.scenes import TILE_SIDE, SceneGenerator

CPU = torch.device("cpu")
SCENE_SIZE = Size(96, 64)
ZOOM_RANGE = (1, 2)


@pytest.mark.parametrize("quality", [75, 95])
@pytest.mark.parametrize("subsample_chroma", [False, True])
def test_simulated_jpeg_matches_libjpeg(quality, subsample_chroma):
    pixels = data.chelsea()
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling="4:2:0" if subsample_chroma else "4:4:4")
    expected = np.asarray(Image.open(file))
    actual = to_pixels(simulate_jpeg(to_tensor(pixels), quality, subsample_chroma))
    libjpeg_psnr = peak_signal_noise_ratio(pixels, expected)
    assert peak_signal_noise_ratio(expected, actual) > libjpeg_psnr + 6
    assert peak_signal_noise_ratio(pixels, actual) == pytest.approx(libjpeg_psnr, abs=0.3)


@pytest.mark.slow
def test_graphics_reach_full_contrast_and_saturated_colors():
    scenes = [sample_graphic_scene(Size(200, 120), np.random.default_rng(seed), CPU) for seed in range(40)]
    assert all(scene.shape == (1, 3, 120, 200) and 0 <= scene.min() <= scene.max() <= 1 for scene in scenes)
    assert any(scene.diff(dim=3).abs().max() == 1 for scene in scenes)
    assert any(np.ptp(scene.mean((0, 2, 3)).numpy()) == 1 for scene in scenes)


def test_dead_leaves_image_has_only_the_given_colors_on_black():
    colors = np.array([[255, 0, 0], [0, 200, 30]] * 10, np.uint8)
    image = draw_dead_leaves(Size(120, 80), colors, (4, 12), np.random.default_rng(0))
    assert image.size == (120, 80)
    assert {color for _, color in image.getcolors()} == {(0, 0, 0), (255, 0, 0), (0, 200, 30)}


def test_dead_leaves_radii_cover_equal_areas_per_octave():
    colors = np.full((400, 3), 255, np.uint8)
    # The canvas is so large that few shapes overlap.
    image = draw_dead_leaves(Size(2500, 2500), colors, (8, 64), np.random.default_rng(0))
    labels, _ = ndimage.label(np.asarray(image)[..., 0])
    areas = np.bincount(labels.ravel())[1:]
    # That needs a quarter as many shapes at twice the radius, which is four times the area.
    median_area = np.median(areas)
    assert np.mean(areas > 4 * median_area) == pytest.approx(0.5 / 4, abs=0.04)


def test_dead_leaves_tiles_are_distinct_and_reproducible():
    tiles = np.stack(generate_tiles([data.coffee()], count=4, side=96))
    assert tiles.shape == (4, 96, 96, 3)
    assert tiles.dtype == np.uint8
    assert len({tile.tobytes() for tile in tiles}) == 4
    assert np.array_equal(generate_tiles([data.coffee()], count=4, side=96), tiles)


def test_dead_leaves_tiles_take_their_colors_from_each_palette_image_in_rotation():
    red = np.full((4, 4, 3), (255, 0, 0), np.uint8)
    blue = np.full((4, 4, 3), (0, 0, 255), np.uint8)
    mean_colors = np.stack(generate_tiles([red, blue], count=6, side=96)).mean((1, 2))
    assert mean_colors.argmax(1).tolist() == [0, 2, 0, 2, 0, 2]


def test_dead_leaves_tiles_have_edges_even_for_a_uniform_palette_image():
    gray = np.full((4, 4, 3), 128, np.uint8)
    for tile in generate_tiles([gray], count=4, side=192):
        assert np.abs(np.diff(tile.astype(int), axis=1)).max() > 15
        assert np.mean(tile.max(2) == 0) < 0.15, "the shapes cover too little of the black background"


def sample_high_contrast_scenes(tile, count):
    generator = SceneGenerator([tile], CPU)
    rng = np.random.default_rng(0)
    return torch.cat([generator.sample_high_contrast_scene(SCENE_SIZE, rng, ZOOM_RANGE) for _ in range(count)])


def test_high_contrast_scenes_are_bright_even_from_a_dark_photograph():
    dark_tile = data.astronaut() // 8
    scenes = sample_high_contrast_scenes(dark_tile, count=20)
    assert scenes.shape == (20, 3, 64, 96)
    means = scenes.mean((1, 2, 3))
    assert 0.49 < means.min() < 0.6
    assert 0.75 < means.max() < 0.86
    ordinary = SceneGenerator([dark_tile], CPU).sample_scene(SCENE_SIZE, np.random.default_rng(0), ZOOM_RANGE, (1, 1))
    assert ordinary.mean() < 0.2


def test_high_contrast_scenes_can_clip_at_both_ends_of_the_range():
    stripes = np.where(np.arange(TILE_SIDE) // 8 % 2, 220, 30).astype(np.uint8)
    scenes = sample_high_contrast_scenes(np.broadcast_to(stripes[:, None], (TILE_SIDE, TILE_SIDE, 3)), count=30)
    assert 0 <= scenes.min() <= scenes.max() <= 1
    black_fractions = (scenes == 0).float().mean((1, 2, 3))
    white_fractions = (scenes == 1).float().mean((1, 2, 3))
    assert ((black_fractions > 0.2) & (white_fractions > 0.2)).any()


def test_high_contrast_scenes_are_determined_by_the_generator():
    scenes = sample_high_contrast_scenes(data.astronaut(), count=2)
    assert torch.equal(sample_high_contrast_scenes(data.astronaut(), count=2), scenes)
    assert not torch.equal(scenes[0], scenes[1])
