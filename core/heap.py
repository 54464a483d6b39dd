"""Returning freed memory to the operating system."""

import ctypes
import platform


def trim_heap() -> None:
    """Release the free pages of glibc's heap, which otherwise stay resident. With another C library, do nothing.

    glibc takes blocks of up to 32 MB from its heap, and cannot reuse that memory for larger ones.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
