"""Latency and memory measurements on the host CPU.

`host` implements `underglass bench`. `timer` runs each task in its own `worker` process, and interleaves the runs
of several tasks. `workloads` loads what is timed, `mac_count` counts a model's multiply-adds, and `peak_throughput`
builds the model that measures the CPU's peak INT8 rate.
"""
