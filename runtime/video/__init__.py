"""Restoring videos frame by frame. Decoding and encoding are in `imaging.video`.

- `restore`: the frame loop.
- `deflicker`: limits brightness jumps that the network adds to a static scene.
- `temporal_stats`: measures temporal noise and flicker before and after restoration.
"""
