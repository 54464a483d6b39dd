"""The ISO base media file format (ISO/IEC 14496-12), which is the container of MP4, MOV, 3GP, HEIC and AVIF.

Such a file is a tree of boxes, each with a size, a four-character type and a payload.

- `boxes` iterates over the boxes in a byte range, and `box_tree` parses the hierarchy of a video file.
- `edit_list` reads a track's edit list, and `movie` collects what FFmpeg does not expose.
- `box_copier` copies metadata boxes into a file that FFmpeg wrote.
"""
