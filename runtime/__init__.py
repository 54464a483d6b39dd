"""Restoring images, raw frames and videos with a panel's TFLite files. Nothing here imports torch.

- `restorer`: `restore` and `Restorer`, for one frame. `scale_adapter` handles scales that a network is not trained for.
- `restore_files`: files and directories. `inputs`, `directory_scan` and `output_paths` plan the jobs, `pipeline`
  overlaps their I/O with inference, and `restore_outputs` and `restore_journal` write the outputs resumably.
- `tflite/`: reading, editing and running .tflite files.
- `faces/`: face detection, and the second-stage network that refines faces.
- `video/`: the frame loop, deflickering and temporal statistics.
"""
