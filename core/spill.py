"""`SpilledArray`, which moves a large array from memory to a temporary file until it is needed."""

import tempfile
import weakref
from contextlib import ExitStack, suppress
from typing import IO

import numpy as np

MAX_RESIDENT_BYTES = 16 * 2**20
"""An array up to this size stays in memory. That also limits the number of open files."""


class SpilledArray:
    """Holds `array`, in an anonymous temporary file if it has more than `MAX_RESIDENT_BYTES`.

    The operating system deletes the file when this object is collected or the process ends. If the file cannot be
    written, as on a full disk, the array stays in memory. An instance is not thread-safe.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._storage: np.ndarray | IO[bytes] = array
        if array.nbytes <= MAX_RESIDENT_BYTES:
            return
        # The file has the array's order in memory, which selects the kernels that PyTorch runs on it.
        axes = np.argsort([-stride for stride in array.strides], kind="stable")
        self._inverse_axes = np.argsort(axes)
        with suppress(OSError), ExitStack() as open_files:
            file = open_files.enter_context(tempfile.TemporaryFile())
            np.save(file, np.ascontiguousarray(array.transpose(axes)))
            file.flush()
            self._storage = file
            weakref.finalize(self, open_files.pop_all().close)

    def load(self) -> np.ndarray:
        """Return the array. It may be the original and not a copy, so it must not be modified."""
        if isinstance(self._storage, np.ndarray):
            return self._storage
        self._storage.seek(0)
        array: np.ndarray = np.load(self._storage)
        return array.transpose(self._inverse_axes)
