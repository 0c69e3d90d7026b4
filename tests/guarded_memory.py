"""Arrays next to pages that cannot be touched, so that a stray access faults at once."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None)


def guarded(array, at_end=True):
    """A copy of `array` that ends at a forbidden page, or starts right after one."""
    page = mmap.PAGESIZE
    usable = -(-max(array.nbytes, 1) // page) * page
    block = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for start in (0, page + usable):
        assert _libc.mprotect(ctypes.c_void_p(block.ctypes.data + start), page, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, block, page + (usable - array.nbytes) * at_end)
    copy[...] = array
    return copy
