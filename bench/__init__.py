"""Measurements of exported models.

Subpackages:
    quality: Image quality on pairs of captures and references (`underglass eval`).
    latency: Latency and memory on the host CPU (`underglass bench`).
    android: Latency on the accelerators of an Android phone (`underglass bench --android`).
    suite: All of the product and its baselines in one run, and the benchmark page (`underglass measure`).
"""
