"""The network families, one per module. Each module lists its named configurations in `CONFIGS`.

`unet` restores RGB images, `rdunet` restores Bayer raw frames, `dgformer` restores aligned faces, and `dmnet` learns a
panel's degradation.
"""
