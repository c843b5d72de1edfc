"""Threads that cannot keep the interpreter from exiting."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def spawn(target: Callable[..., object], *args: Any, name: str) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"torchrl-vllm-{name}", daemon=True)
    thread.start()
    return thread


def run_into(future: Future[T], function: Callable[..., T], *args: Any) -> None:
    """Run ``function`` and give its result or its exception to ``future``."""
    try:
        result = function(*args)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def forward(source: Future[T], target: Future[T]) -> None:
    """Give ``target`` the outcome of ``source``, once there is one."""
    source.add_done_callback(lambda done: run_into(target, done.result))


def background(function: Callable[..., T], *args: Any) -> Future[T]:
    """Run ``function`` on a thread of its own."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    spawn(run_into, future, function, *args, name="task")
    return future


def at_once(function: Callable[[K], T], items: Collection[K]) -> dict[K, Future[T]]:
    """Call ``function`` for all items at once, for the last on this thread. All have ended when this returns."""
    if not items:
        return {}
    *others, last = items
    futures = {item: background(function, item) for item in others} | {last: Future[T]()}
    try:
        futures[last].set_result(function(last))
    except Exception as error:
        futures[last].set_exception(error)
    concurrent.futures.wait(futures.values())
    return futures
