"""The record of what a run has made in its output directory. Nothing else there is changed or removed."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from .. import disk
from ..textfiles import read_record

FORMAT = 1


class Inventory:
    """Names in the directory. A finished folder has the list of its files; with None, all of it is ours."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / ".torchrl-vllm-inventory.json"
        self.exists = self._path.exists()
        self._made: dict[str, list[str] | None] = {}
        if self.exists:
            self._made = read_record(self._path, FORMAT, "made")["made"]

    def __contains__(self, name: str) -> bool:
        return name in self._made

    def is_foreign(self, name: str) -> bool:
        path = self._folder / name
        return name not in self._made and (path.exists() or path.is_symlink())

    def adopt(self, name: str, files: list[str] | None = None) -> None:
        """Take something as ours. The next :meth:`save` records that."""
        self._made[name] = files

    def save(self) -> None:
        disk.replace_text(self._path, json.dumps({"format": FORMAT, "made": self._made}))

    def free_name(self, name: str) -> str:
        """With a number, if it is somebody else's."""
        stem, suffix = os.path.splitext(name) if name.endswith((".yaml", ".jsonl")) else (name, "")
        numbered = (f"{stem}_{number}{suffix}" for number in itertools.count(2))
        return next(free for free in itertools.chain([name], numbered) if not self.is_foreign(free))

    def register(self, name: str) -> Path:
        """Record a file or folder, under a free name, before it is made."""
        name = self.free_name(name)
        if name not in self._made:
            self.adopt(name)
            self.save()
        return self._folder / name

    def new_folder(self, name: str) -> Path:
        """An empty folder, in place of any of ours by that name."""
        while (path := self.register(name)).exists():
            self.remove(path.name)
        self.adopt(path.name)
        self.save()
        path.mkdir()
        return path

    def finish(self, path: Path) -> None:
        """Force a folder to disk, and list its files: what is put there later is not ours."""
        disk.sync_tree(path)
        self.adopt(path.name, files_in(path))
        self.save()

    def remove(self, name: str) -> None:
        """A folder stays, and is no longer ours, if it holds files of somebody else's."""
        path, files = self._folder / name, self._made[name]
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        elif files is None:
            shutil.rmtree(path)
        else:
            for file in files:
                (path / file).unlink(missing_ok=True)
            for parent in sorted({p for file in files for p in Path(file).parents} | {Path()}, reverse=True):
                with contextlib.suppress(OSError):
                    (path / parent).rmdir()
        del self._made[name]
        self.save()

    def remove_all(self, prefix: str, but: Collection[str] = ()) -> None:
        """Remove what we made under such names."""
        for name in [name for name in self._made if name.startswith(prefix) and name not in but]:
            self.remove(name)

    def remove_unfinished(self, *prefixes: str) -> None:
        for name in [
            name for name, files in self._made.items() if name.startswith(prefixes) and files is None
        ]:
            self.remove(name)

    def switch(self, draft: Path, name: str) -> None:
        """Put a finished folder in place of ours by that name. Files that others added to that one stay."""
        final, old = self._folder / name, None
        if final.exists():
            old = self.new_folder(f"{name}.old")
            old.rmdir()
            # The first release listed no files: its folder has those that we write now.
            self.adopt(old.name, self._made[name] or self._made[draft.name])
            self.save()
            final.rename(old)
        self.adopt(name, self._made[draft.name])
        self.save()
        draft.rename(final)
        disk.sync(self._folder)
        self.remove(draft.name)
        if old is not None and not old.is_symlink():
            for file in set(files_in(old)) - set(self._made[old.name] or ()):
                if not (final / file).exists():
                    (final / file).parent.mkdir(parents=True, exist_ok=True)
                    (old / file).rename(final / file)
        self.remove_all(f"{name}.old")


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
