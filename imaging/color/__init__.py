"""Transfer functions, which map linear intensity to pixel values, and the tags by which a file states them.

- `transfer` converts pixel values between the two supported encodings, linear and sRGB.
- `stated_transfer` identifies a transfer function from a code, a gamma or a sampled curve.
- `icc` does so for an ICC profile, and creates profiles.
- `tags` selects among the color tags of an image, and converts them between file formats.
"""
