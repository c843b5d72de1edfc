"""The package's exceptions, and how they cross a process boundary without pickle."""

from __future__ import annotations

import contextlib
import importlib.util
import traceback
from collections.abc import Iterator


class ConfigError(ValueError):
    """A configuration file, flag or input file is wrong. Nothing was started."""


class WeightsError(ValueError):
    """The weights were refused: they do not fit an engine, or are not finite. No engine was changed."""


class EngineError(RuntimeError):
    """An engine is dead, unreachable, out of service or wrongly started."""


class SyncError(RuntimeError):
    """Too few engines took a sync, a trainer rank failed, or an engine failed verification."""


class StoreError(SyncError):
    """A store of versions is unreachable, full, damaged or another writer's, or lacks a version."""


class ReplayError(RuntimeError):
    """A replay node is unreachable, out of disk space, or cannot use its directory."""


class EpisodeError(RuntimeError):
    """An episode has ended or expired, too many are open, or an agent keeps failing."""


class EngineDiedError(EngineError):
    """An engine, or one of its workers, has ended for good."""


class NotFiniteError(EngineError):
    """An engine that is in service reported NaN or infinity for a token that it sampled."""


class TransportError(SyncError):
    """A transfer broke off. The one who sees this is not necessarily the one at fault."""


class ResendError(SyncError):
    """What arrived is corrupt, or builds on weights that the receiver lacks. Sending it whole helps."""


class NoRoomError(SyncError):
    """A host has too little memory for a snapshot or a shadow."""


class SettingsChangedError(Exception):
    """A request was made for settings that its replay node no longer has, and was not carried out."""


# Subclasses stand before their bases: an error travels as the first of these that it is an instance of.
_PORTABLE: tuple[type[Exception], ...] = (
    TransportError,
    ResendError,
    NoRoomError,
    StoreError,
    SyncError,
    EngineDiedError,
    EngineError,
    EpisodeError,
    ReplayError,
    SettingsChangedError,
    WeightsError,
    ConfigError,
    TimeoutError,
    ConnectionError,
    IndexError,
    KeyError,
    TypeError,
    ValueError,
)


def to_message(error: BaseException) -> list[str]:
    """Describe an exception in JSON terms."""
    for kind in _PORTABLE:
        if isinstance(error, kind):
            return [kind.__name__, str(error.args[0]) if len(error.args) == 1 else str(error)]
    return ["RuntimeError", f"{type(error).__name__}: {error}"]


def with_traceback(error: BaseException) -> list[str]:
    """As :func:`to_message`. An error that is not one of ours also says where it was raised."""
    name, text = to_message(error)
    if not isinstance(error, SyncError | EngineError | WeightsError | EpisodeError | ConfigError):
        text += "\n" + "".join(traceback.format_exception(error)).rstrip()
    return [name, text]


def from_message(message: list[str]) -> Exception:
    """Rebuild the exception that :func:`to_message` described."""
    name, text = message
    return next((kind for kind in _PORTABLE if kind.__name__ == name), RuntimeError)(text)


def require(module: str, extra: str) -> None:
    """Raise an ImportError with the install command if an optional package is missing."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"This needs {module}, which is not installed. "
            f"In a checkout of torchrl-vllm, run: pip install '.[{extra}]'"
        )


@contextlib.contextmanager
def loading_model(name: str) -> Iterator[None]:
    """Turns what transformers raises for a wrong name or folder into a ConfigError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {str(error).splitlines()[0]}") from None


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise a ValueError that lists the choices unless ``value`` is one of them."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
