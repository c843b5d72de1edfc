"""Who reads whose chunks from whom. A pure function, which the hosts' fallbacks make safe to be wrong.

Hosts that need the same chunks form a chain behind each owner, so that every link carries each chunk once. The
chains of different owners start at different hosts.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..net.messages import T
from ..protocol.workers import ReadOrder

_FALLBACKS = 3
_MOST_CONNECTIONS = 4


class Host(NamedTuple):
    """An engine host that is to be filled.

    Attributes:
        needs: Equal for hosts that need the same chunks.
        chunks: How many those are.
        relay: Where it serves them; None if others cannot reach it.
        based: Whether it has the base, and so takes deltas.
        beside: The owners whose memory it can read.
    """

    needs: int
    chunks: int
    relay: str | None
    based: bool = False
    beside: frozenset[int] = frozenset()


def plan(
    owned_bytes: Sequence[int], hosts: Sequence[Host], holders: Sequence[str] = ()
) -> list[list[ReadOrder]]:
    """The reads of each host. ``holders`` have the version already, and spare the owners."""
    reads: list[dict[tuple[str, ...], list[int]]] = [collections.defaultdict(list) for _ in hosts]
    groups, neighbours = collections.defaultdict(list), collections.defaultdict(set)
    for index, host in enumerate(hosts):
        groups[host.needs].append(index)
        for owner in host.beside:
            neighbours[owner].add(index)
            reads[index][()].append(owner)
    *before, total = itertools.accumulate(owned_bytes, initial=0)
    for group in groups.values():
        chains = collections.defaultdict(list)
        for owner, size in enumerate(owned_bytes):
            if size:
                chains[before[owner] * len(group) // total, frozenset(neighbours[owner])].append(owner)
        for (turn, skipped), owners in chains.items():
            members = [index for index in group if index not in skipped]
            for index, relays in _chain(hosts, members, turn, _rotated(holders, turn)):
                reads[index][relays] += owners
    return [[ReadOrder(owners, list(relays)) for relays, owners in own.items()] for own in reads]


def _rotated(items: Sequence[T], turn: int) -> list[T]:
    turn %= max(1, len(items))
    return [*items[turn:], *items[:turn]]


def _chain(
    hosts: Sequence[Host], members: list[int], turn: int, holders: list[str]
) -> list[tuple[int, tuple[str, ...]]]:
    """Each member with those before it, nearest first. Who has no base comes late, so that deltas stay deltas."""
    order = sorted(
        _rotated(members, turn), key=lambda index: (not hosts[index].based, not hosts[index].relay)
    )
    # A chain takes as many steps as it has hosts and chunks together, so one with few chunks becomes a tree.
    fanout = 1 if all(hosts[index].chunks >= len(order) for index in order[:1]) else 2
    paths: list[tuple[str, ...]] = []
    chain, leaves = [], itertools.count()
    for index in order:
        relay = hosts[index].relay
        if not paths:
            upstream = tuple(holders[:_FALLBACKS])
        elif relay:
            upstream = paths[(len(paths) - 1) // fanout]
        else:  # Those that pass nothing on are spread over the chain, from its idle end.
            upstream = paths[-1 - next(leaves) % len(paths)]
        chain.append((index, upstream))
        if relay:
            paths.append((relay, *upstream)[:_FALLBACKS])
    return chain


def connections(chunks: int, hosts: int) -> int:
    """More fill a long or fast link, but each holds a chunk back at every step of a chain."""
    return max(1, min(_MOST_CONNECTIONS, chunks // (8 * hosts)))
