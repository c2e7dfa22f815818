"""Allocator settings for a process that runs networks on the CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def configure_allocator() -> None:
    """Stop glibc from returning freed tensors to the kernel, which zeroes the pages on reuse.

    Those page faults cost more than a small network's arithmetic. The setting is process-wide,
    so the commands apply it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
