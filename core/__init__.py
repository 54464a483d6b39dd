"""Utilities that every other package uses. Nothing here imports torch, LiteRT or another Underglass package.

- `errors`: the exception classes, and helpers that build their messages.
- `files`, `output_lock`, `file_lock`: atomic writes, and locks on files and output directories.
- `geometry`, `framing`: image sizes, and a frame's position, scale and orientation on the sensor.
- `budget`, `progress`: step and time limits of long jobs, and their progress callback.
- `json_text`, `markdown`: text formats for results.
- `spill`, `heap`: large arrays in temporary files, and the release of freed memory.
- `stderr`: suppression of native libraries' log output.
"""
