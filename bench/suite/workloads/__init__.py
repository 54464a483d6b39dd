"""Code that runs inside the benchmark suite's worker processes.

Each `load_*` function does the untimed set-up and returns a `Workload`, whose `run` is timed. Its arguments arrive
as JSON, so paths are strings.
"""
