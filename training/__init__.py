"""Training of a panel's networks.

`train.train` is the entry point. A recipe (`recipe`, shipped ones in `recipes/`) selects the network, the data
mixture, the loss and the optimizer. `dataset` loads the user's images, `sampling` turns them into batches, and `loop`
runs the one training loop that all networks and quantization-aware training share. `job` connects these and records
the run in the header of the weights.
"""
