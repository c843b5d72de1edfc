"""Rows as a forest: a prefix that several have in common is one path of nodes. It touches no tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def sorted_by_prefix(rows: Sequence[Indices]) -> tuple[list[int], list[int]]:
    """An order in which rows with a common prefix are neighbours; and what each shares with the one before it."""
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    shared = [0] if rows else []
    for before, after in itertools.pairwise(rows[index] for index in order):
        length = min(len(before), len(after))
        differences = np.flatnonzero(before[:length] != after[:length])
        shared.append(int(differences[0]) if len(differences) else length)
    return order, shared


def even_parts(rows: Sequence[Indices], count: int) -> list[list[int]]:
    """The rows' numbers, in so many parts of about as many distinct tokens."""
    order, shared = sorted_by_prefix(rows)
    added = [len(rows[index]) - common for index, common in zip(order, shared, strict=True)]
    parts: list[list[int]] = [[] for _ in range(count)]
    total = sum(added) + 1
    for index, own, end in zip(order, added, itertools.accumulate(added), strict=True):
        parts[int((end - own / 2) / total * count)].append(index)
    return parts


@dataclass(frozen=True)
class Forest:
    """The nodes are in depth-first order, so the descendants of node ``k`` are those after it and before ``ends[k]``.

    Attributes:
        depths: Each node's place in its rows.
        paths: For each row, its nodes.
    """

    tokens: Indices
    depths: Indices
    ends: Indices
    paths: list[Indices]

    @classmethod
    def of(cls, rows: Sequence[Indices]) -> Forest:
        order, shared = sorted_by_prefix(rows)
        size = sum(map(len, rows)) - sum(shared)
        tokens, depths, ends = np.empty((3, size), np.int64)
        paths, path, count = {}, np.empty(0, np.int64), 0
        for index, common in zip(order, shared, strict=True):
            row = rows[index]
            new = np.arange(count, count + len(row) - common)
            tokens[new], depths[new] = row[common:], np.arange(common, len(row))
            paths[index] = path = np.concatenate([path[:common], new])
            count += len(new)
            ends[path] = count
        return cls(tokens, depths, ends, [paths[index] for index in range(len(rows))])

    def ancestors(self, node: int) -> Indices:
        return np.flatnonzero(self.ends[:node] > node)

    def is_chain(self, nodes: range) -> bool:
        """Whether each of these nodes is the parent of the next."""
        return self.depths[nodes[-1]] - self.depths[nodes[0]] == len(nodes) - 1

    def blocks(self, merged: int, longest: int) -> list[range]:
        """The nodes, cut into chains of at most ``longest``.

        Short chains are joined: up to ``merged`` nodes, or up to half as many as they have ancestors, since each
        block gets a copy of those.
        """
        branches = np.flatnonzero(np.diff(self.depths) != 1) + 1
        blocks: list[range] = []
        for first, end in itertools.pairwise([0, *branches.tolist(), len(self.tokens)]):
            for start in range(first, end, longest):
                stop = min(start + longest, end)
                limit = max(merged, min(longest, self.depths[start] // 2))
                if blocks and stop - blocks[-1].start <= limit:
                    blocks[-1] = range(blocks[-1].start, stop)
                else:
                    blocks.append(range(start, stop))
        return blocks
