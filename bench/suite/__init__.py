"""The benchmark suite behind `underglass measure`: it times the product and its baselines, and writes a page.

`measure` plans a run from its arguments and the `defaults`.
`cases` defines what is timed, `fixtures` builds the files that those cases need, and
`workloads` is the code that runs in the worker processes. `runner` does the timing, `quality` scores the exported
files, and `targets` derives the summary metrics. `results` is the JSON format, and `report` renders it.
"""
