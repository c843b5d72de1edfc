"""The progress bars of transformers, which would fill a log file with their updates."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def others_bars_hidden(also_on_a_terminal: bool = False) -> Iterator[None]:
    from transformers.utils import logging as others

    with contextlib.ExitStack() as stack:
        if others.is_progress_bar_enabled() and (also_on_a_terminal or not sys.stderr.isatty()):
            others.disable_progress_bar()
            stack.callback(others.enable_progress_bar)
        yield
