"""Image quality metrics for `underglass eval`, computed on pairs.

A pair is a capture, taken through the display panel, and a reference of the same scene without the panel.
`restoration` scores restored captures, with `faces`, `arcface` and `lpips_metric` for the optional metrics.
`degradation` scores networks that simulate the panel.
"""
