"""The hashes by which a resumed run recognizes its training images."""

import json
import shutil

import pytest
from skimage import data

from underglass.data import dataset_records
from underglass.data.dataset_records import compute_images_digest, compute_pairs_digest
from underglass.data.pairs import PairSet
from underglass.tests.helpers import save_image


def compute_digests(directory):
    return (
        compute_images_digest([directory / "HQ"], with_landmarks=True),
        compute_pairs_digest(PairSet(directory), with_landmarks=True),
    )


@pytest.mark.parametrize("max_hashed_bytes", [2**31, 1000])
def test_digests_depend_on_content_and_not_on_location(pairs, tmp_path, monkeypatch, max_hashed_bytes):
    monkeypatch.setattr(dataset_records, "_MAX_HASHED_BYTES", max_hashed_bytes)
    copy = shutil.copytree(pairs, tmp_path / "copy", copy_function=shutil.copyfile)
    original_digests = compute_digests(copy)
    assert original_digests == compute_digests(pairs)
    (copy / "HQ/landmarks.json").write_text(json.dumps({"coffee": [[0.5, 0.5]] * 5}))
    digests_with_landmarks = compute_digests(copy)
    save_image(copy / "HQ/coffee.png", data.coffee()[:128, :192])
    assert len({*original_digests, *digests_with_landmarks, *compute_digests(copy)}) == 6


def test_pairs_in_memory_have_different_digests(pairs):
    first, second, _ = PairSet(pairs)
    assert compute_pairs_digest(PairSet([first])) != compute_pairs_digest(PairSet([second]))
