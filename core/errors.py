"""The exceptions that Underglass raises for invalid input, and helpers that build and classify error messages.

Each message is one line that names the file or parameter, its value, what was expected, and the remedy.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OUT_OF_MEMORY_MESSAGE = "out of memory; close other programs, or use smaller images"
_ALLOCATION_FAILURE_PATTERN = re.compile(
    r"out of memory|bad_alloc|(can't|cannot|could not|failed to|unable to) allocate|memory allocation"
    r"|can't start new thread|failed to map segment|XNNPack delegate failed to reshape runtime",
    re.IGNORECASE,
)
"""Torch, LiteRT, ONNX Runtime and the codecs raise `RuntimeError` or their own classes, so only the message identifies
a failed allocation. XNNPACK allocates its tensors as it reshapes, and LiteRT reports only that this step failed."""


class UnderglassError(Exception):
    """The base class of all errors that are caused by invalid input."""


class ImageError(UnderglassError):
    """An image, a video, or a directory of images or pairs is invalid."""


class PanelError(UnderglassError):
    """A panel directory, its weights or a checkpoint is invalid."""


class ModelError(UnderglassError):
    """An exported model file is invalid, or does not support the requested operation."""


class RecipeError(UnderglassError):
    """A training recipe is invalid."""


class OutputError(UnderglassError):
    """An output cannot be written, or writing it would overwrite data."""


class DownloadError(UnderglassError):
    """A third-party model, which is downloaded on first use, is unavailable."""


class UnderglassWarning(UserWarning):
    """The operation succeeded, but skipped a default step or made an assumption about its input."""


def format_exception_message(error: BaseException) -> str:
    """Return the message of `error` on one line, or its class name if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__


def check_format_version(
    path: Path, version: int, supported_version: int, error_type: type[UnderglassError] = UnderglassError
) -> None:
    """Reject a file that a later release wrote.

    Args:
        path: The file, for the error message.
        version: The format version that the file states.
        supported_version: The latest format version that this release reads.
        error_type: The class of the error.

    Raises:
        UnderglassError: An `error_type`, if `version` exceeds `supported_version`.
    """
    if version > supported_version:
        raise error_type(
            f"{path} has format {version}, and this release reads up to format {supported_version}; upgrade Underglass"
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an error that caused it, reports a failed allocation in Python or a native library."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        # The messages of `UnderglassError` and `OSError` hold file names, which may be any text.
        if not isinstance(error, UnderglassError | OSError) and _ALLOCATION_FAILURE_PATTERN.search(str(error)):
            return True
        error = error.__cause__
    return False


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, and report how to install it if it is missing.

    Args:
        extra: The name of the package extra that installs the dependency.
        purpose: The feature that needs it, as the subject of the error message.

    Raises:
        UnderglassError: The block raised `ModuleNotFoundError`.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnderglassError(f"{purpose} needs {error.name}; install underglass[{extra}]") from error
