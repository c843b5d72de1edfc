"""Loads ``kernels.py`` only where it is of use, which it is not if each sync changes most values."""

from __future__ import annotations

import concurrent.futures
import importlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from types import ModuleType

from ..errors import SyncError
from ..net.threads import run_into
from .layout import Layout
from .transports.base import BEAT_SECONDS

_PATIENCE_SECONDS = 120
_lock = threading.Lock()
_loading: list[Future[ModuleType]] = []


def _started() -> Future[ModuleType]:
    with _lock:
        if not _loading:
            _loading.append(Future())
            # No daemon: the interpreter must not end under the compiler.
            work = _loading[0], importlib.import_module, f"{__package__}.kernels"
            threading.Thread(target=run_into, args=work, name="torchrl-vllm-kernels", daemon=False).start()
        return _loading[0]


def expect_deltas(layout: Layout) -> None:
    """Load them beside a first transfer, if its values are so narrow that a step will leave most as they are."""
    if not _loading and any(s.dtype.is_floating_point and s.dtype.itemsize < 4 for s in layout.specs):
        _started()


def loading_kernels() -> Iterator[None]:
    """Yields now and then until they are there, so that the caller can give a sign of life."""
    loading = _started()
    for _ in range(int(_PATIENCE_SECONDS / BEAT_SECONDS)):
        if loading.done() or concurrent.futures.wait([loading], BEAT_SECONDS).done:
            loading.result()
            return
        yield
    raise SyncError(f"numba did not compile our kernels within {_PATIENCE_SECONDS} s. Sync with delta=False.")
