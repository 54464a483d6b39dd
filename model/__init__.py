"""PyTorch definitions of the neural networks and of the physical panel model, with their serialization.

`networks` has one module per network family, `layers` their building blocks, and `physics` the differentiable model of
a display panel in front of a camera. `registry` builds a network by name, and `weights` and `checkpoint` read and write
its state. Fitting and training are in `calibration` and `training`.

The attribute names of submodules, parameters and buffers are part of the file formats: they are the keys in weight
files and the tensor names in exported models. They cannot be renamed, so class docstrings explain them.
"""
