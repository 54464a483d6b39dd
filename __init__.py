"""Underglass restores images from under-display cameras, and builds the INT8 models that do so.

It fits a physical model of the display panel to a few calibration images (`calibrate`), trains networks on data that
this model synthesizes (`train`, `quantize_weights`, or `adapt` for all steps), exports and verifies them
(`export_tflite`, `verify`), and runs them (`restore`, `Restorer`).

`__init__.pyi` lists the public names. Each is imported on first use, so that restoring never loads torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
