"""Reading a video as RGB frames, and writing a copy of it with new frames, through PyAV (FFmpeg).

- `reader` decodes the frames, and `writer` encodes new ones and copies the other streams and the metadata.
- `splicing` applies edit lists, and `dropped_content` describes what an output lacks.
- `formats` lists the supported containers, and can be imported without loading PyAV.
"""
