"""The C allocator's settings. They matter only under glibc."""

import ctypes
import os
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Have glibc reuse each iteration's activations, in a process that this package owns.

    By default it hands them back to the kernel, and faulting them in again takes a fifth of the
    time of a convolutional network's gradient.
    """
    if platform.libc_ver()[0] == "glibc":
        # A vector over the threshold is mapped anew each time, which huge pages make far cheaper.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 256 << 20)
        # Each thread would else keep freed memory of its own.
        mallopt(_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Hand back what loading the data and trying the model took."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
