"""Synthetic data: clean scenes, their simulated captures through a panel, and the tensors that networks read.

`simulator` degrades one image, and `dataset_writer` a directory of images. Clean scenes come from `scenes` (tiled
photographs), `dead_leaves` (random shapes), `graphics` (text and barcodes) and `face_compositing` (pasted faces).
`sample_images` and `stress_scenes` are fixed scenes for verification. `samples` defines the training sample and the
batch, `pretrained` runs a panel's trained networks on them, and `jpeg` simulates compression.
"""
