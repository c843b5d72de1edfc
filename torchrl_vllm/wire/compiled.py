"""Loads ``kernels.py`` when it is first needed, which a sync that changes most values never does."""

from __future__ import annotations

import concurrent.futures
import importlib
import threading
from collections.abc import Iterator

from ..errors import SyncError
from ..net.threads import background
from .transports.base import BEAT_SECONDS

_PATIENCE_SECONDS = 120
_loaded = threading.Event()


def loading_kernels() -> Iterator[None]:
    """Yields now and then until they are there, so that the caller can give a sign of life."""
    if _loaded.is_set():
        return
    loading = background(importlib.import_module, f"{__package__}.kernels")
    for _ in range(int(_PATIENCE_SECONDS / BEAT_SECONDS)):
        if concurrent.futures.wait([loading], BEAT_SECONDS).done:
            loading.result()
            return _loaded.set()
        yield
    raise SyncError(f"numba did not compile our kernels within {_PATIENCE_SECONDS} s. Sync with delta=False.")
