"""Generated lamps, HDR scenes as clean data, and the flare that they cause."""

import numpy as np
import pytest
import torch
from PIL import Image

from underglass.artifacts.headers import PanelHeader
from underglass.artifacts.panel import Panel
from underglass.core.geometry import Size
from underglass.model.physics.panel_model import PanelModel
from underglass.model.registry import build_network
from underglass.synthesis.dataset_writer import synthesize
from underglass.synthesis.lamps import LampSampler
from underglass.tests.helpers import save_image
from underglass.training.dataset import Data, TrainingDataset
from underglass.training.recipe import apply_settings, load_recipe
from underglass.training.sampling.frame_generator import FrameGenerator

LAMP = np.s_[30:34, 46:50]
BESIDE_LAMP = np.s_[30:34, 54:58]


@pytest.fixture
def flare_panel(tmp_path):
    model = PanelModel(Size(96, 64), "linear")
    wide_psf = model.optics.enable_flare().requires_grad_(False)
    model.optics.level.fill_(0.5)
    wide_psf.log_light.fill_(np.log(0.5))
    wide_psf.lamp_intensities.fill_(40)
    (tmp_path / "panel").mkdir()
    model.write_file(tmp_path / "panel", PanelHeader().to_dict())
    return Panel.open(tmp_path / "panel")


def create_scene(lamp_intensity):
    scene = np.full((64, 96, 3), 0.1, np.float32)
    scene[LAMP] = lamp_intensity
    return scene


def read_pixels(path):
    return np.asarray(Image.open(path), float)


def test_generated_sources_follow_the_given_intensities():
    def compute_median_peak(intensity):
        scenes = torch.zeros(15, 1, 3, 200, 200)
        for seed, scene in enumerate(scenes):
            LampSampler([intensity] * 2).add_sources(scene, np.random.default_rng(seed))
        assert scenes.min() >= 0
        return scenes.flatten(1).amax(1).median()

    assert 7 < compute_median_peak(30) / compute_median_peak(2) < 16


def test_small_white_regions_become_lamps_and_a_white_background_does_not():
    scene = torch.from_numpy(create_scene(1)).permute(2, 0, 1)[None]
    scene[..., :30] = 1
    expanded = LampSampler([20, 20]).expand_clipped_regions(scene, np.random.default_rng(0))
    assert expanded[0, 1][LAMP].min() > 10
    assert torch.equal(expanded.clamp_max(1), scene)
    assert expanded[..., :30].max() == 1


def test_synthesize_clips_an_hdr_scene_after_the_blur(tmp_path, flare_panel):
    (tmp_path / "clean").mkdir()
    for intensity in (1, 20, 40):
        np.save(tmp_path / "clean" / f"{intensity}.npy", create_scene(intensity))
    synthesize(tmp_path / "clean", tmp_path / "pairs", panel=flare_panel)
    white, dim, bright = (read_pixels(tmp_path / f"pairs/LQ/{name}.png")[BESIDE_LAMP].mean() for name in (1, 20, 40))
    assert (bright - white) / (dim - white) == pytest.approx(39 / 19, rel=0.05)
    np.testing.assert_array_equal(read_pixels(tmp_path / "pairs/HQ/40.png"), read_pixels(tmp_path / "pairs/HQ/1.png"))


def test_synthesize_gives_the_lamps_of_an_ordinary_image_the_calibrated_intensity(tmp_path, flare_panel):
    path = save_image(tmp_path / "scene.png", np.rint(255 * create_scene(1)).astype(np.uint8))
    synthesize(path, tmp_path / "pairs", panel=flare_panel)
    assert read_pixels(tmp_path / "pairs/LQ/scene.png")[BESIDE_LAMP].mean() > 2 * 25.5


@pytest.mark.parametrize(("settings", "has_lamps"), [([], True), (["data.lamp_probability=0"], False)])
def test_training_scenes_of_a_flare_panel_have_lamps_by_default(tmp_path, flare_panel, settings, has_lamps):
    (tmp_path / "clean").mkdir()
    np.save(tmp_path / "clean" / "scene.npy", create_scene(50))
    recipe = apply_settings(load_recipe("preview"), settings)
    signature = build_network("preview").signature
    dataset = TrainingDataset(Data(clean=[tmp_path / "clean"]), flare_panel, signature, recipe)
    assert dataset.hdr_images[0].max() == 50
    generator = FrameGenerator(
        flare_panel, signature, recipe.data, dataset.tiles, torch.device("cpu"), hdr_images=dataset.hdr_images
    )
    random = np.random.default_rng(0)
    scenes = torch.cat([generator.sample_scene(random) for _ in range(6)])
    assert bool(scenes.max() > 5) == has_lamps
    sample = generator.simulate_capture(scenes, random)
    assert sample.clean.max() <= 1
    assert sample.capture.max() <= 1
