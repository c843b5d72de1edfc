"""Writes versions: their parts first, and the manifest last. It also removes what no kept version needs."""

from __future__ import annotations

import itertools
import re
import secrets
from dataclasses import dataclass, field

import msgspec

from ..errors import StoreError
from ..wire.delta import MOST_CHANGED
from ..wire.messages import ChunkRequest
from ..wire.snapshot import Snapshot
from . import records
from .claim import WritersClaim
from .objects import in_parallel
from .reader import Chain, StoreReader
from .records import StoredModel, StoredPart, VersionName, VersionRecord

_MOST_MODELS = 1.9  # What a new reader reads. The rest of two models is for its listings and its requests.
_MOST_STEPS = 256  # Each costs that reader two round trips, however small it is.


@dataclass
class Unstored:
    """A version to write. It remembers its parts, so that another try goes on where the last one failed."""

    number: int
    model: StoredModel
    snapshot: Snapshot
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    parts: dict[str, StoredPart] = field(default_factory=dict)

    @property
    def name(self) -> VersionName:
        return VersionName(self.number, self.token)


class StoreWriter:
    """It holds the store's claim from its start.

    Attributes:
        newest: The last version in the store.
        base: That one in memory, if the next can be a delta on it.
    """

    def __init__(self, reader: StoreReader, keep: int | None) -> None:
        self._reader, self._objects, self._keep = reader, reader.objects, keep
        self.claim = WritersClaim(self._objects)
        self.newest = reader.newest()
        self.base: Snapshot | None = None
        self._chain: Chain | None = None
        self._remove_unfinished()

    def go_on_from(self, snapshot: Snapshot) -> None:
        """It holds the newest version."""
        self._chain, self.base = self._reader.chain(self.newest), snapshot

    def write(self, version: Unstored) -> None:
        record, chain = self._as_delta(version), self._chain
        if record and not self._reader.has(self.newest):  # Somebody has emptied the store.
            record = None
        if record and chain:
            chain = Chain(None, [*chain.steps, _sized(record)], version.model)
        if record is None or chain is None or _is_too_long(chain, version.snapshot.portion.nbytes):
            # It keeps its delta, for the followers that are up to date.
            base, delta = (record.base, record.delta) if record else (None, [])
            whole = self._write_parts(version, None)
            record = VersionRecord(version.name, version.number, whole, base, delta, version.model)
            chain = Chain(None, [_sized(record)], version.model)
        if chain.steps[0].size > records.MOST_MANIFEST_BYTES:
            limit = records.MOST_MANIFEST_BYTES >> 20
            raise StoreError(f"Its manifest would be larger than the limit of {limit} MiB.")
        self.claim.check()
        if not self._objects.create(name := records.manifest_of(version.number), records.to_bytes(record)):
            raise StoreError(f"Another writer has made {self._objects.shown(name)}.")
        self.newest, self._chain, self.base = version.number, chain, version.snapshot

    def _as_delta(self, version: Unstored) -> VersionRecord | None:
        chain, base, snapshot = self._chain, self.base, version.snapshot
        if chain is None or base is None or chain.model.tensors != version.model.tensors:
            return None
        if snapshot.count_changes(base) > MOST_CHANGED * sum(s.numel for s in version.model.tensors.specs):
            return None
        delta = self._write_parts(version, base)
        model = None if version.model == chain.model else version.model
        return VersionRecord(
            version.name, chain.steps[0].name.version, [], chain.steps[-1].name, delta, model
        )

    def _write_parts(self, version: Unstored, base: Snapshot | None) -> list[StoredPart]:
        snapshot, layout = version.snapshot, version.snapshot.portion.layout
        names = [
            version.name.part("delta" if base else "whole", n) for n in range(records.count_parts(layout))
        ]

        def write(part: int) -> None:
            if names[part] in version.parts:
                return
            request = ChunkRequest(
                snapshot.id, base.id if base else None, list(records.chunks_in(layout, part))
            )
            pieces: list[bytes | memoryview] = []
            for chunk in filter(None, snapshot.outgoing(request, base)):
                payload = snapshot.chunk(chunk.header.chunk) if chunk.payload is None else chunk.payload
                pieces += [chunk.header.pack(), payload.numpy().data]
            self._objects.write(names[part], data := b"".join(pieces))
            version.parts[names[part]] = StoredPart.of(data)

        in_parallel(write, len(names))
        return [version.parts[name] for name in names]

    def _folders(self) -> list[tuple[int, str]]:
        names = self._objects.names(records.PARTS)
        return [(int(n[:12]), f"{records.PARTS}/{n}") for n in names if re.fullmatch(records.FOLDER_NAME, n)]

    def _remove_parts(self, folder: str) -> None:
        self._objects.remove_matching(folder, records.PART_NAME)
        self._objects.remove_if_empty(folder)

    def _remove_unfinished(self) -> None:
        """A writer that ends leaves the parts of at most one version. If there are more, manifests are missing."""
        unlisted = [(number, folder) for number, folder in self._folders() if number > self.newest]
        for number in (self.newest, *(number for number, _ in unlisted[:1])):
            self._objects.remove_drafts(records.shelf_of(number), records.MANIFEST_NAME)
        if len(unlisted) == 1:
            self._remove_parts(unlisted[0][1])

    def remove_old(self) -> None:
        """The later go first, and each before its parts: whatever is still listed after a kill is whole."""
        if self._keep is None:
            return
        numbers = self._reader.newest_first()
        *_, oldest_kept = itertools.islice(numbers, self._keep)
        if (record := self._reader.record(oldest_kept)) is None:
            return
        needless = [number for number in numbers if number < record.origin]
        for number in needless:
            self._objects.remove(records.manifest_of(number))
        for shelf in set(map(records.shelf_of, needless)):
            self._objects.remove_if_empty(shelf)
        for number, folder in self._folders():
            if number < record.origin:
                self._remove_parts(folder)


def _sized(record: VersionRecord) -> VersionRecord:
    return msgspec.structs.replace(record, size=len(records.to_bytes(record)))


def _is_too_long(chain: Chain, model_bytes: int) -> bool:
    return (
        chain.bytes_to_read > _MOST_MODELS * model_bytes
        or len(chain.steps) > _MOST_STEPS
        or sum(record.size for record in chain.steps) > records.MOST_MANIFEST_BYTES
    )
