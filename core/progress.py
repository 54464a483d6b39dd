"""The type of the `on_progress` argument of long-running functions."""

from collections.abc import Callable

ProgressCallback = Callable[[float, str], None]
"""Called with the completed fraction, 0..1, and a short status message."""
