"""Imports the functions that a configuration names, without letting the files beside them hide other modules."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ..errors import ConfigError
from ..net.process import is_standard_library

_LOSS_ARGUMENTS = ("log_probs", "engine_log_probs", "entropy", "advantage", "mask")


def import_function(path: str, what: str) -> Callable[..., object]:
    """``package.module:function``, ``package.module.function`` or ``folder/file.py:function``."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    file = Path(where if where.endswith(".py") else f"{where}.py").resolve()
    is_file = where.endswith(".py") or (where.isidentifier() and file.is_file())
    folder = str(file.parent if is_file else Path.cwd())
    is_new = folder not in sys.path
    if is_new:  # Its neighbours come before installed packages only while it is imported.
        sys.path.insert(1 + max(n for n, entry in enumerate(sys.path) if is_standard_library(entry)), folder)
    try:
        function = getattr(_import_file(file) if is_file else importlib.import_module(where), name)
    except (ImportError, AttributeError, ValueError, SyntaxError, OSError) as error:
        raise ConfigError(
            f"Cannot import the {what} {path!r}: {error}. Write it as module:function."
        ) from None
    except (Exception, SystemExit):
        raise ConfigError(f"Cannot import the {what} {path!r}:\n{traceback.format_exc(-3)}") from None
    finally:
        if is_new:
            sys.path.remove(folder)
            sys.path.append(folder)
    if not callable(function):
        raise ConfigError(f"The {what} {path!r} is not a function.")
    return function


def import_agent(path: str) -> Callable[..., object]:
    return _taking(path, "agent", ("episode", "row"), "a reward")


def import_advantage(path: str) -> Callable[..., object]:
    return _taking(path, "advantage", ("rewards",), "a number for each")


def _taking(path: str, what: str, arguments: tuple[str, ...], result: str) -> Callable[..., object]:
    function = import_function(path, what)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise ConfigError(
            f"The {what} {path} must take ({', '.join(arguments)}), and return {result}."
        ) from None
    return function


def import_loss(path: str) -> Callable[..., object]:
    function = import_function(path, "loss")
    signature = inspect.signature(function)
    try:
        signature.bind(**{name: None for name in _LOSS_ARGUMENTS if name in signature.parameters})
    except TypeError as error:
        raise ConfigError(
            f"The loss {path} is {error}. It can take, by name: {', '.join(_LOSS_ARGUMENTS)}."
        ) from None
    return function


def _import_file(file: Path) -> ModuleType:
    """Under its own name, unless another module has that: verl's rewards lie in files such as ``math.py``."""
    name = file.stem
    if name in sys.modules:
        taken = Path(getattr(sys.modules[name], "__file__", None) or "").resolve() != file
    else:
        others = [entry for entry in sys.path if Path(entry).resolve() != file.parent]
        taken = (
            name in sys.stdlib_module_names
            or importlib.machinery.PathFinder.find_spec(name, others) is not None
        )
    if taken:
        name = re.sub(r"\W", "_", str(file))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def sources_of(function: Callable[..., object]) -> tuple[str, str]:
    """The function's own source, and that of its whole file. Either is empty if there is none."""

    def source(thing: Callable[..., object] | ModuleType | None) -> str:
        try:
            return inspect.getsource(thing) if thing else ""
        except (OSError, TypeError):
            return ""

    return source(function), source(inspect.getmodule(function))
