"""Readers and writers of the still image formats: `jpeg`, `png`, `tiff`, `heif`, `avif`, and `pillow` for WebP and BMP.

A reader takes a binary file and returns a `base.DecodedImage`. A writer takes a path, samples and metadata.
Libraries other than Pillow are imported only when a file needs them. Other packages use `imaging.image_io`, which
selects the codec.
"""
