"""Latency measurements on an Android phone, for `underglass bench --android`.

`benchmark` drives the demo app's headless benchmark through `adb`. `golden_data` writes each model with a known
input and the host's output, against which the app checks every accelerator.
"""
