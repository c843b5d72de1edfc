import collections

from hypothesis import given
from hypothesis import strategies as st

from torchrl_vllm.sync.planner import Host, plan

owners = st.lists(st.integers(0, 100), min_size=1, max_size=9).filter(any)
traits = st.tuples(
    st.integers(0, 1), st.booleans(), st.booleans(), st.frozensets(st.integers(0, 8), max_size=2)
)


def upstream(reads, owner):
    [relays] = [read.relays for read in reads if owner in read.owners]
    return relays


@given(owners, st.lists(traits, min_size=1, max_size=12), st.integers(1, 30))
def test_every_host_reaches_every_owner_without_a_cycle(sizes, kinds, chunks):
    hosts = [
        Host(needs, chunks, str(i) if reachable else None, based, beside & set(range(len(sizes))))
        for i, (needs, reachable, based, beside) in enumerate(kinds)
    ]
    reads = plan(sizes, hosts)
    for owner in (index for index, size in enumerate(sizes) if size):
        for start, host in enumerate(hosts):
            path = [start]
            while relays := upstream(reads[path[-1]], owner):
                assert int(relays[0]) not in path
                path.append(int(relays[0]))
            assert all(hosts[index].needs == host.needs for index in path)
            assert not host.based or all(hosts[index].based for index in path)
            assert owner not in host.beside or path == [start]


@given(owners, st.integers(1, 12))
def test_no_link_carries_more_than_one_copy(sizes, count):
    reads, sent = plan(sizes, [Host(0, 100, str(i)) for i in range(count)]), collections.Counter()
    for own in reads:
        for owner in (owner for read in own for owner in read.owners):
            sent[next(iter(upstream(own, owner)), owner)] += sizes[owner]
    assert [sent[owner] for owner in range(len(sizes))] == sizes
    assert all(sent[str(i)] <= sum(sizes) for i in range(count))


def test_fallbacks_lead_up_the_chain_and_holders_spare_the_owner():
    reads = plan([1], [Host(0, 100, name) for name in "abcde"], holders=["h"])
    assert ["".join(upstream(own, 0)) for own in reads] == ["h", "ah", "bah", "cba", "dcb"]


def test_few_chunks_make_a_tree():
    reads = plan([1], [Host(0, 2, name) for name in "abcdefg"])
    assert ["".join(upstream(own, 0)) for own in reads] == ["", "a", "a", "ba", "ba", "ca", "ca"]


def test_hosts_that_only_dial_out_are_spread_over_the_others():
    reads = plan([1], [Host(0, 100, name) for name in (None, "a", None, "b", None)])
    assert ["".join(upstream(own, 0)[:1]) for own in reads] == ["b", "", "a", "a", "b"]
