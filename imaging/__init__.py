"""Image and video files, and the pixel operations that do not need torch.

- `image_io` reads and writes still images through `codecs`, and `video` does the same for videos.
- `color` converts between linear and sRGB values, and reads and writes color tags.
- `bit_depth` and `white_level` convert between sample ranges.
- `exif` and `orientation` handle EXIF and XMP, and `isobmff` parses the containers of MP4, MOV, HEIC and AVIF.
- `dng` reads camera raw files, and `raw`, `bayer` and `npy` handle packed Bayer raw.
- `metrics` computes PSNR and SSIM, and `face_alignment` defines the crop around a face.

Arrays are NumPy arrays in (H, W, C) layout, unless a function states another.
"""
