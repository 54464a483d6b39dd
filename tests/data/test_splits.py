"""Splitting pairs into a training set and a validation set."""

import numpy as np
import pytest

from underglass.data.pairs import Pair
from underglass.data.splits import split_pairs


@pytest.fixture(scope="module")
def distinct_pairs():
    """18 pairs of unrelated scenes, from dim to bright."""
    random = np.random.default_rng(0)
    scenes = [random.integers(60 + 10 * index, size=(24, 24, 3), dtype=np.uint8) for index in range(18)]
    return [Pair(str(index), scene, scene) for index, scene in enumerate(scenes)]


def test_scene_is_never_in_both_sets(loaded_pairs):
    repeats = [Pair(f"{pair.name} again", pair.capture, np.roll(pair.reference // 2, 2, 1)) for pair in loaded_pairs]
    split = split_pairs([*loaded_pairs, *repeats])
    original, repeat = split.validation
    assert repeat.name == f"{original.name} again"
    assert len(split.train) == 8
    assert "too similar" in split.validation_warnings[0]
    assert "too few" in split.validation_warnings[1]


def test_enough_scenes_give_no_warning(distinct_pairs):
    split = split_pairs(distinct_pairs)
    assert len(split.validation) == 3
    assert split.validation_warnings == []


def test_darkest_and_brightest_scene_are_trained_on(distinct_pairs):
    assert {"0", "17"} <= {pair.name for pair in split_pairs(distinct_pairs).train}


def test_validation_pair_of_a_training_scene_is_named(distinct_pairs):
    split = split_pairs(distinct_pairs[:9], distinct_pairs[3:4] + distinct_pairs[9:])
    assert "scene of the training pairs: 3." in split.validation_warnings[0]


def test_single_pair_is_not_held_out(distinct_pairs):
    assert split_pairs(distinct_pairs[:1]).validation == []
