"""Calibration: fitting the physical panel model to pairs of images, taken with and without the panel.

`calibrate` is the entry point and writes a panel directory. `optics_fit` fits the blur, the flat field and the stray
light by gradient descent, using `initialization`, `losses`, `regularization` and `checkpoint`. `sensor_fit` fits the
demosaicing artifacts and the noise in closed form. `charts` draws the test charts to photograph, and `plot` the result.
"""
