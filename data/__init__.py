"""Datasets of image pairs. Nothing here imports torch.

A pair is one scene photographed twice: the capture through the display panel, and the reference without it.

- `pairs`, `file_matching`, `udc`, `encoding_selection`: finding, reading and decoding pairs.
- `registration`, `cleaning`, `splits`: aligning and repairing pairs, and holding some out for validation.
- `provenance`, `dataset_records`: marking simulated captures, and recording what a run was trained on.
- `landmarks`: the stored landmarks of a directory of faces.
"""
