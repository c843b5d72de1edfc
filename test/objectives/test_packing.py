"""Forests and their cuts, against sets of prefixes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchrl_vllm.objectives.batches import forests, rectangles
from torchrl_vllm.objectives.forest import Forest, even_parts

ROWS = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9).map(np.array), min_size=1, max_size=12
)


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


def groups(count, size, prompt, reply):
    random = np.random.default_rng(0)
    prompts = [np.concatenate([[7] * 5, random.integers(1000, size=prompt - 5)]) for _ in range(count)]
    return [np.concatenate([p, random.integers(1000, size=reply)]) for _ in range(size) for p in prompts]


@given(ROWS, st.integers(0, 8), st.integers(1, 8))
def test_each_prefix_is_one_node_whose_ancestors_are_its_tokens(rows, merged, longest):
    forest = Forest.of(rows)
    assert len(forest.tokens) == len(prefixes(rows))
    for row, path in zip(rows, forest.paths, strict=True):
        assert forest.tokens[path].tolist() == row.tolist()
        for depth, node in enumerate(path):
            assert forest.depths[node] == depth and forest.ancestors(node).tolist() == path[:depth].tolist()
    blocks = forest.blocks(merged, longest)
    assert [node for block in blocks for node in block] == list(range(len(forest.tokens)))
    for block in blocks:
        assert forest.is_chain(block) == (set(block[:-1]) <= set(forest.ancestors(block[-1])))


@given(ROWS, st.integers(1, 30), st.integers(1, 12))
def test_each_row_is_in_one_micro_batch_within_the_limits(rows, tokens, most):
    sizes = {forests: lambda own: len(prefixes(own)), rectangles: lambda own: len(own) * max(map(len, own))}
    for cut, size in sizes.items():
        parts = cut(rows, tokens, most)
        assert sorted(index for part in parts for index in part) == list(range(len(rows)))
        assert all(len(p) == 1 or (len(p) <= most and size([rows[i] for i in p]) <= tokens) for p in parts)


def test_groups_that_fit_stay_whole_on_a_rank_and_in_a_micro_batch():
    rows = groups(8, 8, 600, 200)
    for parts, sizes in ((forests(rows, 8192), [3, 3, 2]), (even_parts(rows, 4), [2] * 4)):
        assert sorted((len({index % 8 for index in part}) for part in parts), reverse=True) == sizes


def test_short_replies_to_a_long_prompt_copy_its_keys_only_a_few_times():
    forest = Forest.of(groups(1, 100, 6000, 130))
    keys = sum(len(forest.ancestors(block.start)) + len(block) for block in forest.blocks(256, 10**6))
    assert keys < 3 * len(forest.tokens)


def test_padded_rows_are_of_about_one_length():
    rows = [np.zeros(length) for length in np.random.default_rng(0).integers(100, 2000, 64)]
    padded = sum(len(part) * max(len(rows[index]) for index in part) for part in rectangles(rows, 8192))
    assert sum(map(len, rows)) / padded > 0.95
