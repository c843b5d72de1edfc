"""How many rows of a batch each node gives, so that the whole is what one node with all the rows would give."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..protocol import Offer, Query, indices


class Shares(NamedTuple):
    queries: dict[int, Query]
    order: np.ndarray | None = None
    """Puts the nodes' rows, taken node by node, into the order of their age."""


def divide(query: Query, offers: dict[int, Offer], splits: bool, rng: np.random.Generator) -> Shares | None:
    """None if there is too little. Unless the nodes' sampler ``splits``, one node gives the whole batch."""
    offers = {node: offer for node, offer in offers.items() if offer.waiting}
    if not offers:
        return None
    if all(offer.groups is not None for offer in offers.values()):
        return _without_replacement(query, offers, rng)
    assert query.rows is not None
    if query.patient and not splits:
        offers = {node: offer for node, offer in offers.items() if offer.waiting >= query.rows}
    if not offers or (query.patient and sum(offer.waiting for offer in offers.values()) < query.rows):
        return None
    masses = np.array(
        [offer.waiting if offer.mass is None else offer.mass for offer in offers.values()], float
    )
    if not splits:
        return Shares({int(rng.choice(list(offers), p=masses / masses.sum())): query})
    counts = rng.multinomial(query.rows, masses / masses.sum()).tolist()
    return Shares(
        {node: query._replace(rows=n, patient=False) for node, n in zip(offers, counts, strict=True) if n}
    )


def _without_replacement(query: Query, offers: dict[int, Offer], rng: np.random.Generator) -> Shares | None:
    queues = [indices(offer.groups).reshape(3, -1) for offer in offers.values()]
    nodes = np.repeat(list(offers), [queue.shape[1] for queue in queues])
    rows, tokens, _ = np.concatenate(queues, 1)
    if query.oldest:  # A node's clock may have been set back.
        turns = [np.maximum.accumulate(queue[2]) for queue in queues]
    else:  # When each would come up, if all that wait on every node were shuffled together.
        turns = [
            (rng.exponential(size=queue.shape[1]) / (offer.waiting - np.arange(queue.shape[1]))).cumsum()
            for queue, offer in zip(queues, offers.values(), strict=True)
        ]
    order = np.concatenate(turns).argsort(kind="stable")
    count, full = query.fit(rows[order], tokens[order])
    if query.patient and not full:
        return None
    nodes, rows, tokens = nodes[order[:count]], rows[order[:count]], tokens[order[:count]]
    queries = {
        node: query._replace(
            rows=int(rows[nodes == node].sum()),
            max_tokens=query.max_tokens and max(1, int(tokens[nodes == node].sum())),
            patient=True,
        )
        for node in np.unique(nodes).tolist()
    }
    return Shares(queries, nodes.repeat(rows).argsort(kind="stable").argsort() if query.oldest else None)
