"""Changes to files that a kill or a power loss leaves whole or absent, and locks on them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from .errors import StoreError


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(fd)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def make_folder(path: Path) -> None:
    """With its parents."""
    if not path.is_dir():
        make_folder(path.parent)
        try:
            path.mkdir(exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a folder") from None
        sync(path.parent)


def draft_of(pattern: str) -> str:
    """The pattern of what a kill leaves of a file whose name has this one."""
    return rf"\.{pattern}\.[0-9a-f]{{8}}"


def replace_bytes(path: Path, data: bytes, mode: int = 0o666) -> None:
    """A reader finds the old content or the new, never a part."""
    _write(path, data, mode, os.replace)


def create_bytes(path: Path, data: bytes) -> None:
    """Likewise. Raises FileExistsError if there is such a file."""
    _write(path, data, 0o666, os.link)


def _write(path: Path, data: bytes, mode: int, publish: Callable[[Path, Path], None]) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode(errors="backslashreplace"))


class DiskFullError(OSError):
    """Its message is one line, for the user."""


@contextlib.contextmanager
def explaining_full_disk(folder: Path) -> Iterator[None]:
    """Libraries report a full disk in many ways. torch.save gives only a position in the file."""
    signs = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "unexpected pos", "file write failed"
    try:
        yield
    except BaseException as error:
        is_clear = isinstance(error, KeyboardInterrupt | StoreError)  # A store names its own place.
        if is_clear or not any(sign in str(error) for sign in signs):
            raise
        raise DiskFullError(
            f"No space left on the disk of {folder}, or its quota is used up. Free some, and run the same command: "
            "the last checkpoint is whole."
        ) from None


def try_lock(fd: int, shared: bool = False) -> bool:
    """False if another holds the lock. Raises OSError if the file system has no locks."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
