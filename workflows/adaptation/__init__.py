"""`adapt`: from a directory of pairs to a panel with verified INT8 files, within a time budget.

- `pipeline`: the entry point. `stages`: calibration, training, quantization and verification.
- `auto_config`: the recipe settings and the initial weights. `scoring`: whether a network improves the pairs.
- `schedule`: how the time is divided. `stage_log`: which stages are finished, so that a run can resume.
- `workspace`: the hidden working directory, and installing the result. `result`, `report`: what the user gets.
"""
