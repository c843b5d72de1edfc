"""From a staged version to a worker's GPU. All the host's work is done before the engine pauses.

Each worker pins the bytes that it reads. A slice of columns, as a row-parallel layer takes, lies in a piece for each
row: torch would first gather those on the host, so they are packed beforehand into memory of the worker's own.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..errors import NoRoomError
from ..wire.layout import Box, Layout, Spec
from ..wire.segment import Segment
from .boxed import Boxed

logger = logging.getLogger("torchrl_vllm")


def _part(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[tuple(slice(*side) for side in box)]


def _key(view: torch.Tensor) -> tuple[object, ...]:
    return view.data_ptr(), view.shape, view.stride(), view.dtype


class Uploader:
    """Holds the packed slices of the version that it prepared last."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._room: tuple[Layout, Segment] | None = None
        self._packed: dict[tuple[object, ...], torch.Tensor] = {}

    def prepare(self, segment: Segment, layout: Layout, boxes: Mapping[str, Box]) -> None:
        """While the engine generates."""
        self._packed = {}
        if not segment.data.is_cpu:
            return
        views = segment.views(layout)
        parts = {name: _part(views[name], box) for name, box in boxes.items()}
        scattered = {name: part for name, part in parts.items() if not part.is_contiguous()}
        segment.pin(self._device, [layout.bytes_around(n, boxes[n]) for n in boxes if n not in scattered])
        if scattered and (places := self._places_for(scattered)):
            self._packed = {_key(part): places[name].copy_(part) for name, part in scattered.items()}

    def _places_for(self, parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
        """In pinned memory, which serves every version of the same layout."""
        layout = Layout(Spec.of(name, part.dtype, part.shape) for name, part in parts.items())
        if self._room is None or self._room[0] != layout:
            self._room = None
            try:
                self._room = layout, Segment.create(layout.nbytes)
            except NoRoomError:
                logger.warning(
                    "This worker lacks %.1f GB of host memory to pack its slices in, so it pauses for longer.",
                    layout.nbytes / 1e9,
                )
                return None
        layout, memory = self._room
        memory.pin(self._device)
        return memory.views(layout)

    def packed(self, view: torch.Tensor) -> torch.Tensor:
        """The values of a view of a staged tensor: from pinned memory, if that is the slice that was packed."""
        return self._packed.get(_key(view), view)

    def tensors(
        self, views: Mapping[str, torch.Tensor], boxes: Iterable[tuple[str, Box]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each has its box on the GPU. The current stream must be waited for before the host's bytes change."""
        for name, box in boxes:
            part = self.packed(_part(views[name], box))
            try:
                part = part.to(self._device, non_blocking=True)
            except torch.OutOfMemoryError:
                logger.debug(
                    "The GPU has no room for a copy of %s, so its loader reads it from the host.", name
                )
            yield name, Boxed.of(part, box, views[name].shape)
