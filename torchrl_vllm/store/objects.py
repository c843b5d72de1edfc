"""The objects under one URL. Each request has a deadline, and is repeated until then if the store is away."""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import os
import posixpath
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from .. import disk
from ..errors import ConfigError, StoreError
from ..net.threads import at_once, background

T = TypeVar("T")

_AT_ONCE = 8
_FIRST_ANSWER_SECONDS = 20.0  # A store that has never answered is more likely misnamed than away.
_LASTING_KINDS = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)
_LASTING_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EINVAL)
_CREDENTIALS = re.compile(r"(?<=://)[^\s:@/]*:[^\s@]*@|\?[^\s\"']*=[^\s\"']*")


def location(url: str | os.PathLike[str]) -> str:
    """The URL as any process can use it, and as any log may show it."""
    text = os.fspath(url)
    if not text.strip():
        raise ConfigError("A store needs a folder or a URL, such as s3://bucket/run.")
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    if _CREDENTIALS.search(text):
        raise ConfigError(
            "A store's URL must hold no password and no query, since it is shown and saved. Give credentials in the "
            "environment: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_<PROTOCOL>_<OPTION>."
        )
    protocol, _, path = text.partition("://")
    if protocol == "memory":
        raise ConfigError("A store in memory would end with its server. Name a folder, or an object store.")
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise ConfigError(f"Cannot use the store {text}: {error}.") from None
    return location(path) if kind is LocalFileSystem else text.rstrip("/")


def in_parallel(work: Callable[[int], object], count: int) -> None:
    """For each number below ``count``. After a failure no more begin, and all have ended.

    They go in three waves or more, so that work on the first overlaps the transfer of the others.
    """
    numbers, failures = iter(range(count)), list[Exception]()

    def lane(_: int) -> None:
        while not failures and (number := next(numbers, None)) is not None:
            try:
                work(number)
            except Exception as error:
                failures.append(error)

    at_once(lane, range(min(-(-count // 3), _AT_ONCE)))
    if failures:
        raise failures[0]


class Objects:
    """Names are relative to ``url``. An object is there whole, or not at all."""

    def __init__(self, url: str | os.PathLike[str], timeout: float) -> None:
        self.url, self._timeout = location(url), timeout
        self._patience = min(timeout, _FIRST_ANSWER_SECONDS)
        self._is_folder = "://" not in self.url
        self._system, self._root = LocalFileSystem(), self.url
        if not self._is_folder:
            self._system, self._root = fsspec.url_to_fs(self.url, skip_instance_cache=True)

    def shown(self, name: str) -> str:
        return posixpath.join(self.url, name)

    def read(self, name: str, most: int) -> bytes | None:
        """Its first ``most`` bytes. None if it is not there."""
        return self._request("read", name, lambda path: self._system.cat_file(path, start=0, end=most), None)

    def names(self, folder: str) -> list[str]:
        def listed(path: str) -> list[str]:
            self._system.invalidate_cache()
            return [posixpath.basename(each.rstrip("/")) for each in self._system.ls(path, detail=False)]

        return self._request("list", folder, listed, [])

    def make_root(self) -> None:
        if self._is_folder:
            self._request("make", "", lambda path: disk.make_folder(Path(path)))

    def write(self, name: str, data: bytes) -> None:
        self._request("write", name, lambda path: self._put(path, data, replace=True))

    def create(self, name: str, data: bytes) -> bool:
        """False if somebody else has been first. An earlier try of ours may have landed unanswered."""

        def put(path: str) -> bool:
            try:
                self._put(path, data, replace=False)
            except FileExistsError:
                return self._system.cat_file(path, start=0, end=len(data) + 1) == data
            return True

        return self._request("write", name, put)

    def _put(self, path: str, data: bytes, replace: bool) -> None:
        if self._is_folder:
            # As when a mount is away. A folder that we made now would be hidden once it is back.
            if not os.path.lexists(self.url):
                raise ConnectionError("the store's folder is gone")
            disk.make_folder(Path(path).parent)
            (disk.replace_bytes if replace else disk.create_bytes)(Path(path), data)
        else:
            self._system.pipe_file(path, data, mode="overwrite" if replace else "create")

    def remove(self, name: str) -> None:
        self._request("remove", name, self._system.rm_file, None)

    def remove_matching(self, folder: str, pattern: str) -> None:
        """With their drafts."""
        self.remove_drafts(folder, pattern)
        names = [name for name in self.names(folder) if re.fullmatch(pattern, name)]
        in_parallel(lambda index: self.remove(f"{folder}/{names[index]}"), len(names))

    def remove_drafts(self, folder: str, pattern: str) -> None:
        """What a writer left in a folder when it was killed."""
        for name in self.names(folder) if self._is_folder else ():
            if re.fullmatch(disk.draft_of(pattern), name):
                self.remove(f"{folder}/{name}")

    def remove_if_empty(self, folder: str) -> None:
        if self._is_folder:
            with contextlib.suppress(OSError):
                os.rmdir(self.shown(folder))

    def _request(self, verb: str, name: str, function: Callable[[str], T], *if_missing: T) -> T:
        path, deadline = posixpath.join(self._root, name), time.monotonic() + self._patience
        cause, pause = f"it did not answer within {self._patience:g} s", 0.05
        while (left := deadline - time.monotonic()) > 0:
            if not concurrent.futures.wait([attempt := background(function, path)], left).done:
                break
            error = attempt.exception()
            if error is None or (if_missing and isinstance(error, FileNotFoundError)):
                self._patience = self._timeout
                return attempt.result() if error is None else if_missing[0]
            cause = _CREDENTIALS.sub("", getattr(error, "strerror", None) or str(error) or repr(error))
            if isinstance(error, _LASTING_KINDS) or getattr(error, "errno", None) in _LASTING_NUMBERS:
                break
            time.sleep(pause := min(2 * pause, 1))
        raise StoreError(f"Cannot {verb} {self.shown(name)}: {cause.rstrip('.')}.")
