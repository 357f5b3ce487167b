"""Takes the cores back from PyTorch's idle threads.

After each eager op, LLVM's and Intel's OpenMP keep their threads spinning for 200 ms, so compiled
code that follows one gets only part of the cores. GNU's spins too briefly to matter.
"""

from __future__ import annotations

import ctypes

import torch

from explorer.recording import torch_private

_DEFAULT_SPIN_MS = 200
_library = ctypes.CDLL(torch_private.NATIVE_LIBRARY)
_SPINS = hasattr(_library, "kmp_set_blocktime") and hasattr(_library, "GOMP_parallel")


def rest_idle_threads() -> None:
    """Runs an empty parallel region with no spinning after it. Eager's next op spins as before."""
    if not _SPINS or (threads := torch.get_num_threads()) == 1:
        return
    if _library.kmp_get_blocktime() != _DEFAULT_SPIN_MS:
        return  # the user's own KMP_BLOCKTIME stands
    try:
        _library.kmp_set_blocktime(0)
        _library.GOMP_parallel(_library.omp_get_thread_num, None, threads, 0)
    finally:
        _library.kmp_set_blocktime(_DEFAULT_SPIN_MS)
