"""Building blocks of the networks, written so that the trained graph is also the exported graph.

`fake_quantize` holds the INT8 range of an activation, `conv` the convolutions, `ops` and `roi_align` the operators
without weights, and `blocks` the composite layers. `traversal` acts on all layers of one type in a network.
"""
