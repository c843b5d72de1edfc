"""What every engine offers to users, over the one interface that every kind of engine implements."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch

from ..errors import EngineDiedError, EngineError
from ..net.rpc import SilenceError
from ..wire.label import Label
from ..wire.protocol import Json, Server, Turn
from .sampling import check_prompts, check_sampling


@dataclass(frozen=True)
class Completion:
    """One sample for one prompt.

    Attributes:
        text: The generated text.
        token_ids: The generated tokens.
        logprobs: The log-probability of each generated token.
        version: The weight version that generated the first token.
        token_versions: The version that generated each token. They differ only with ``in_flight="keep"``.
        finish_reason: ``"stop"``, ``"length"`` or ``"abort"``.
        prompt_token_ids: The prompt, as the engine saw it.
        prompt_logprobs: For each prompt token after the first, if ``prompt_logprobs=0`` was asked for.
        top_logprobs: With ``logprobs=k``, for each generated token the log-probabilities of the k likeliest
            tokens by id. The one that was sampled is always among them.
        top_prompt_logprobs: The same for the prompt, with ``prompt_logprobs=k``.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    version: int
    token_versions: list[int]
    finish_reason: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None = None
    top_prompt_logprobs: list[dict[int, float]] | None = None


def _from_reply(reply: Json) -> Completion:
    """JSON has no numbers for keys, so tables come as pairs."""
    tables: Json = {
        key: list(map(dict, reply[key])) for key in ("top_logprobs", "top_prompt_logprobs") if reply.get(key)
    }
    return Completion(**reply | tables)


class Status(NamedTuple):
    label: Label
    load: int
    stuck: float = 0.0
    """Seconds that its current step has taken so far, where that is known."""


class Workers(Protocol):
    """The updater's own line to an engine's workers, for backends whose replies do not cover them all."""

    @property
    def replicas(self) -> int: ...

    def watch_pause(self, server: Server | None) -> None:
        """Have a worker resume ``server`` if the trainer dies; None once that is no longer needed."""

    def labels(self) -> list[str | None]:
        """What each worker holds after the commit."""


class Backend(Protocol):
    """How to reach an engine. Picklable. A failure to reach it is an OSError or an EngineError."""

    address: str
    """The same in every copy of the handle."""

    host: str
    timeout: float

    def describe(self) -> Json:
        """``model``, ``tokenizer``, and ``sizes``: tensor-, pipeline- and data-parallel."""

    def status(self, timeout: float) -> Status: ...

    def generate(self, prompts: list[Any], sampling: dict[str, Any]) -> list[Json]: ...

    def call_workers(self, message: Json, timeout: float) -> list[Json]:
        """Run an operation on every worker's main thread."""

    def commit(self, turn: Turn, in_flight: str, workers: Workers, timeout: float) -> tuple[Label, float]:
        """Pause, give the workers their turn, resume. Returns the new label and the seconds paused."""

    def sleep(self, level: int) -> None: ...

    def wake_up(self) -> None: ...

    def interrupt(self) -> None:
        """Fail this process's calls in flight. Later calls work."""


class Engine:
    """A handle to a vLLM engine: a context manager, safe to call from several threads.

    A pickled or copied handle reaches the same engine, and closing it leaves the engine running.

    Attributes:
        tensor_parallel_size: As the engine reports it.
        pipeline_parallel_size: Likewise.
        data_parallel_size: Likewise.
    """

    def __init__(self, backend: Backend, name: str, info: Json | None = None) -> None:
        self._backend, self._name = backend, name
        self._closed = False
        self._release: Callable[[], object] = lambda: None
        self._post_mortem: Callable[[], str] = lambda: ""
        with self._reaching():
            self._info = info or backend.describe()
        self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size = self._info["sizes"]

    def __repr__(self) -> str:
        return f"{self._name} (TP={self.tensor_parallel_size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._backend, self._name, self._info)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Engine) and self._backend.address == other._backend.address

    def __hash__(self) -> int:
        return hash(self._backend.address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        if self._closed:
            raise EngineError(f"{self._name} was closed.")
        try:
            yield
        except (OSError, EngineError) as error:
            raise EngineError(f"{self._name}: {self._explain(error)}") from None

    def _explain(self, error: BaseException) -> str:
        """The error's text, with what the engine's starter knows if it may have died."""
        gone = isinstance(error, EngineDiedError | ConnectionError) and not isinstance(error, SilenceError)
        more = self._post_mortem() if gone and not self._closed else ""
        return f"{str(error).rstrip('.')}. {more}" if more else str(error)

    def _status(self, timeout: float) -> Status:
        with self._reaching():
            return self._backend.status(timeout)

    @property
    def version(self) -> int:
        """The weight version of the last sync that this engine committed; 0 before the first."""
        return self._status(self._backend.timeout).label.version

    def generate(self, prompts: str | Sequence[str | Sequence[int]], **sampling: Any) -> list[Completion]:
        """Generate ``n`` completions for each prompt, in order.

        Args:
            prompts: Texts, or lists of token ids.
            **sampling: Fields of ``vllm.SamplingParams``, such as ``max_tokens``, ``temperature`` and ``n``.
        """
        items, sampling = check_prompts(prompts), check_sampling(sampling, self._info.get("sampling"))
        if not items:
            return []
        with self._reaching():
            default = {} if sampling.get("logprob_token_ids") else {"logprobs": 0}
            return list(map(_from_reply, self._backend.generate(items, default | sampling)))

    def score(self, token_ids: Sequence[Sequence[int]]) -> list[list[float]]:
        """The log-probability of each token after the first, for each sequence."""
        for _ in range(3):
            completions = self.generate(token_ids, max_tokens=1, prompt_logprobs=0, detokenize=False)
            if all(completion.finish_reason != "abort" for completion in completions):
                return [completion.prompt_logprobs or [] for completion in completions]
        raise EngineError(f"{self._name}: three syncs in a row aborted the request.")

    def sleep(self, level: int = 1) -> None:
        """Finish the running requests and free the GPU. Needs ``enable_sleep_mode=True``.

        The next sync wakes the engine, and it serves nothing before that.
        """
        with self._reaching():
            self._backend.sleep(level)

    def wake_up(self) -> None:
        """Take back GPU memory. The engine still serves nothing until a sync gives it weights."""
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # It may need what this process has only cached.
        with self._reaching():
            self._backend.wake_up()

    def close(self) -> None:
        """Drop the connections, and end the engine if this handle started it."""
        if not self._closed:
            self._closed = True
            self._backend.interrupt()
            self._release()
