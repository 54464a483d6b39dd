"""Matching the files of a directory into pairs."""

import pytest

from underglass.core.errors import ImageError
from underglass.data.file_matching import match_files


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    ("capture_pattern", "reference_pattern"),
    [
        ("lq/{}.JPG", "Hq/{}.png"),
        ("LQ/{}_LQ.png", "HQ/{}_HQ.png"),
        ("input/day 1/{}.png", "GT/Day 1/{}.TIF"),
        ("{}_lq.png", "{}_gt.png"),
        ("UDC-{}.png", "ref-{}.png"),
        ("Train/Poled/LQ/{}.png", "Train/Poled/HQ/{}.png"),
        ("{}/input.png", "{}/Ground Truth.png"),
        ("with panel/{}.png", "without panel/{}.png"),
        ("blur/{}.png", "sharp/{} (sharp).png"),
    ],
)
def test_files_match_under_each_naming_scheme(tmp_path, capture_pattern, reference_pattern):
    scenes = ("high street", "7", "17", "港")
    for scene in scenes:
        create_empty_files(tmp_path, capture_pattern.format(scene), reference_pattern.format(scene))
    create_empty_files(tmp_path, "notes.txt", ".DS_Store", "__MACOSX/LQ/._7.png")
    create_empty_files((tmp_path / capture_pattern.format("7")).parent, "Thumbs.db", "@eaDir/7.png/THUMB.jpg")

    match = match_files(tmp_path)

    expected = {(tmp_path / capture_pattern.format(name), tmp_path / reference_pattern.format(name)) for name in scenes}
    assert not match.unmatched_paths
    assert set(match.files.values()) == expected


def test_names_match_across_leading_zeros_and_unicode_forms(tmp_path):
    create_empty_files(tmp_path / "LQ", "007.png", "cafe\u0301.png", "8.png")
    create_empty_files(tmp_path / "HQ", "7.png", "CAF\u00c9.png", "80.png")
    match = match_files(tmp_path)
    assert len(match.files) == 2
    assert [path.name for path in match.unmatched_paths] == ["8.png", "80.png"]


def test_directory_without_side_keywords_is_rejected(tmp_path):
    create_empty_files(tmp_path, "first/a.png", "second/a.png")
    with pytest.raises(ImageError, match="LQ"):
        match_files(tmp_path)
