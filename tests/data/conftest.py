import numpy as np
import pytest
from PIL import Image
from skimage import data

from underglass.data.pairs import Pair
from underglass.tests.helpers import simulate_known_panel


@pytest.fixture(scope="session")
def loaded_pairs():
    """Five aligned 256x192 pairs in memory, named "0" to "4"."""
    images = [data.astronaut(), data.coffee(), data.immunohistochemistry(), data.chelsea(), data.rocket()]
    scenes = [np.asarray(Image.fromarray(image).resize((256, 192))) for image in images]
    return [Pair(str(index), simulate_known_panel(scene, index), scene) for index, scene in enumerate(scenes)]
