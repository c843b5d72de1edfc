"""What a run shows while it trains: a bar on a terminal, and a plain line for each step anywhere else."""

from __future__ import annotations

import contextlib
import logging
import sys
import time

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..net.messages import Json


def say(text: str) -> None:
    """Above the bar, if there is one."""
    tqdm.write(text, sys.stdout)
    sys.stdout.flush()


class Progress(contextlib.ExitStack):
    """The time left goes by the steps since it was made, with their evaluations and checkpoints."""

    def __init__(self, done: int, steps: int) -> None:
        super().__init__()
        self._first, self._steps, self._began, self._bar = done, steps, time.monotonic(), None
        if sys.stdout.isatty():
            shape = "step {n}/{total} |{bar}| {remaining} left{postfix}"
            bar = tqdm(initial=done, total=steps, file=sys.stdout, bar_format=shape, smoothing=0, miniters=1)
            self._bar = self.enter_context(bar)
            self.enter_context(logging_redirect_tqdm([logging.getLogger("torchrl_vllm")]))

    def show(self, line: Json) -> None:
        step, about = line["step"], f"reward {line['reward']:.3f}  length {line['completion_length']:.0f}"
        if self._bar is not None:
            self._bar.set_postfix_str(about, refresh=False)
            self._bar.update()
            return
        left = (time.monotonic() - self._began) / (step - self._first) * (self._steps - step)
        changed = f"changed {100 * line['changed_share']:.3g}%  " if "changed_share" in line else ""
        say(
            f"step {step:>3}/{self._steps}  {about}  version {line['weight_version']}  "
            f"sync {line['sync_seconds']:.2f} s  {changed}log-prob gap {line['logprob_gap']:.1e}  "
            f"{line['seconds']:.1f} s  {tqdm.format_interval(left)} left"
        )
