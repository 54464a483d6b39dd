"""The differentiable physical model of a camera behind a display panel.

`optics` models the panel's point spread function, `sensor` the fixed patterns, demosaicing artifacts and noise, and
`panel_model` combines the two and stores them in a file. `convolution` applies the point spread function through
FFTs, and `grids` resizes the low-resolution parameter maps.
"""
