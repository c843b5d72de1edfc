"""Format 1: the names of a store's objects, and the manifest that makes a version of some."""

from __future__ import annotations

import json
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..errors import StoreError
from ..net.messages import decode, encode
from ..protocol.parameter_server import AboutModel
from ..wire.checksum import checksum_of_parts
from ..wire.layout import Layout, Manifest
from ..wire.messages import HEADER

FORMAT = 1
CHUNK_BYTES, CHUNKS_IN_PART = 1 << 20, 32
MOST_MANIFEST_BYTES = 64 << 20
"""Of all the manifests that one version needs, together."""

MANIFESTS, PARTS = "versions", "parts"
SHELF_NAME, MANIFEST_NAME = r"\d{10}", r"\d{12}\.json"
FOLDER_NAME, PART_NAME = r"\d{12}-[0-9a-f]{16}", r"(whole|delta)-\d{6}"


def shelf_of(version: int) -> str:
    """A hundred manifests share a folder, so that finding the newest takes two short listings."""
    return f"{MANIFESTS}/{version // 100:010d}"


def manifest_of(version: int) -> str:
    return f"{shelf_of(version)}/{version:012d}.json"


class VersionName(Struct, frozen=True):
    """The ``token`` tells a version from another by that number, whose writer was killed."""

    version: Annotated[int, Meta(gt=0, lt=10**12)]
    token: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]

    @property
    def folder(self) -> str:
        return f"{PARTS}/{self.version:012d}-{self.token}"

    def part(self, kind: str, index: int) -> str:
        return f"{self.folder}/{kind}-{index:06d}"


class StoredPart(Struct, frozen=True, array_like=True):
    size: Annotated[int, Meta(gt=0, le=CHUNKS_IN_PART * (HEADER.size + CHUNK_BYTES))]
    checksum: str

    @classmethod
    def of(cls, data: bytes) -> StoredPart:
        return cls(len(data), checksum_of_parts([memoryview(data)]))


class StoredModel(Struct, frozen=True):
    tensors: Manifest
    about: AboutModel


class VersionRecord(Struct, frozen=True):
    """What a manifest says. A version is stored whole, as a delta, or as both.

    Attributes:
        origin: The whole version from which it is rebuilt.
        base: The version before it, if it has a delta.
        model: None if it is as in that one. A whole version always has it.
        size: Of the manifest itself, which is not in it.
    """

    name: VersionName
    origin: int
    whole: list[StoredPart]
    base: VersionName | None
    delta: list[StoredPart]
    model: StoredModel | None
    size: int = 0

    def bytes_to_read(self, as_whole: bool) -> int:
        return self.size + sum(part.size for part in (self.whole if as_whole else self.delta))


class _Envelope(Struct):
    format: int
    checksum: str = ""
    record: msgspec.Raw = msgspec.Raw(b"null")


def _count_chunks(layout: Layout) -> int:
    return -(-layout.nbytes // CHUNK_BYTES)


def chunks_in(layout: Layout, part: int) -> range:
    return range(_count_chunks(layout))[part * CHUNKS_IN_PART : (part + 1) * CHUNKS_IN_PART]


def count_parts(layout: Layout) -> int:
    return -(-_count_chunks(layout) // CHUNKS_IN_PART)


def to_bytes(record: VersionRecord) -> bytes:
    fields = {key: value for key, value in encode(record).items() if key != "size"}
    body = json.dumps(fields, separators=(",", ":")).encode()
    return msgspec.json.encode(_Envelope(FORMAT, checksum_of_parts([memoryview(body)]), msgspec.Raw(body)))


def damaged(shown: str, how: object) -> StoreError:
    return StoreError(f"{shown} is damaged: {how!s:.200}. Restore it from a copy, or use another version.")


def from_bytes(data: bytes, version: int, shown: str) -> VersionRecord:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format != FORMAT:
            raise StoreError(
                f"{shown} has format {envelope.format}; this release reads {FORMAT}. Upgrade torchrl-vllm."
            )
        if checksum_of_parts([memoryview(envelope.record)]) != envelope.checksum:
            raise ValueError("it does not match its checksum")
        record = decode(msgspec.json.decode(envelope.record), VersionRecord)
        _check(record, version)
    except (ValueError, RecursionError) as error:
        raise damaged(shown, getattr(error, "problem", error)) from None
    return msgspec.structs.replace(record, size=len(data))


def _check(record: VersionRecord, version: int) -> None:
    if record.name.version != version:
        raise ValueError(f"it describes version {record.name.version}")
    if (record.base is None and not record.whole) or (record.base and record.base.version >= version):
        raise ValueError("it is neither whole nor a delta on an earlier version")
    if record.model is None:
        if record.whole:
            raise ValueError("it lists no tensors")
        return
    tensors = record.model.tensors
    names = {spec.name for spec in tensors.specs}
    if len(names) < len(tensors.specs) or not names.issuperset(name for _, name in tensors.ties):
        raise ValueError("it lists a tensor twice, or ties one that it lacks")
    if any(len(s.shape) > 16 or not all(0 <= size < 1 << 48 for size in s.shape) for s in tensors.specs):
        raise ValueError("one of its shapes is impossible")
    layout = Layout(tensors.specs)
    stored = sum(part.size for part in record.whole)
    if record.whole and stored != layout.nbytes + HEADER.size * _count_chunks(layout):
        raise ValueError("its parts are not as large as its tensors")
