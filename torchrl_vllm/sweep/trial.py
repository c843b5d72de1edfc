"""Inside one rank of a trial: runs the user's script, and passes on what it reports."""

from __future__ import annotations

import contextlib
import importlib
import importlib.abc
import importlib.util
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_launcher: list[Callable[[dict[str, float]], None]] = []


def report(metrics: Mapping[str, Any]) -> None:
    """Give the sweep this trial's metrics. Each call that holds the sweep's metric is a step for the scheduler.

    Only the first rank's calls count, and outside a sweep the call does nothing. The trial may end inside it.
    """
    if _launcher and os.environ.get("RANK", "0") == "0":
        _launcher[0](dict(_numbers(metrics)))


def _numbers(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, numbers.Real) or hasattr(value, "item"):
            with contextlib.suppress(ValueError, TypeError, RuntimeError):  # A tensor of several values.
                yield f"{prefix}{key}", float(value)


def _default_to_gloo(state: Any) -> None:
    """For DeepSpeed on CPUs, Accelerate finds no backend, and each rank then believes that it is alone."""
    init = state.__init__

    def init_with_gloo(self: Any, *args: Any, backend: str | None = None, **kwargs: Any) -> None:
        init(self, *args, backend=backend or "gloo", **kwargs)

    state.__init__ = init_with_gloo


def _redirect(module: Any) -> None:
    if module.__name__ == "accelerate.accelerator":
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and os.environ.get("DS_ACCELERATOR") == "cpu":
            _default_to_gloo(module.PartialState)
        log = module.Accelerator.log

        def log_and_report(self: Any, values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            log(self, values, *args, **kwargs)
            report(values)

        module.Accelerator.log = log_and_report
    else:
        module.report = lambda metrics=None, checkpoint=None, **more: report({**(metrics or {}), **more})


class _Redirector(importlib.abc.MetaPathFinder):
    """Points Ray's and Accelerate's reporting at ours, as soon as they are imported."""

    def __init__(self) -> None:
        self._waiting = {"ray.tune", "ray.train", "ray.air.session", "accelerate.accelerator"}
        for name in self._waiting & sys.modules.keys():
            self._waiting.remove(name)
            _redirect(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        self._waiting.remove(name)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_redirect(module: Any) -> None:
                execute(module)
                _redirect(module)

            spec.loader.exec_module = execute_and_redirect
        return spec


def load_script(script: str) -> Any:
    """A module's name, or a file, beside which its own imports are then found."""
    if not script.endswith(".py"):
        return importlib.import_module(script)
    sys.path.insert(0, str(Path(script).parent))
    spec: Any = importlib.util.spec_from_file_location(Path(script).stem, script)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def run_rank(script: str, parameters: dict[str, Any], address: str, cwd: str) -> Iterator[None]:
    """The body of a rank's process. It is "ready" when the script has returned."""
    from ..net.process import imports_done
    from ..net.rpc import Client
    from .launch import ReportMetrics

    client = Client(address)
    _launcher.append(lambda metrics: client.ask(ReportMetrics(metrics), 3600))
    os.chdir(cwd)
    sys.path.insert(0, cwd)
    sys.argv = [script]
    sys.meta_path.insert(0, _Redirector())
    try:
        module = load_script(script)
        imports_done()
        module.main(parameters)
    except SystemExit as exit_:
        if exit_.code:
            raise
    yield None
