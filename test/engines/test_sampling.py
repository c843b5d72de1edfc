"""No request ends an engine."""

import math
import random

import numpy as np
import pytest
from helpers import VOCAB

from torchrl_vllm import vLLMRemoteWeightUpdater
from torchrl_vllm.engines import sampling

VALUES = [
    *(None, True, False, 0, 1, 2, -1, -2, 5, VOCAB - 1, VOCAB, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 10**30),
    *(0.0, 1.0, 0.5, 2.5, -1.0, 1e-20, 1e-50, 1e20, 1e300, math.inf, -math.inf, math.nan, np.int64(3)),
    *(
        "",
        "a",
        "5",
        "\ud800",
        b"a",
        [],
        [1],
        [2],
        [1.0],
        [-1],
        [VOCAB],
        [None],
        ["a"],
        [""],
        [[1]],
        [[1, 2]],
        (3, 4),
    ),
    *(
        {},
        {1: 1.0},
        {"1": 100},
        {1: "a"},
        {1.5: 1},
        {VOCAB: 1},
        {1: math.nan},
        {2: -math.inf},
        {"a": {"b": 1}},
    ),
    *({"regex": "[ab]+"}, {"regex": "("}, {"regex": 1}, {"choice": ["a"]}, {"choice": []}, {"json": "{"}),
    *({"max_pattern_size": 2, "min_count": 2}, {"max_pattern_size": 2.0, "min_count": 2}),
]


@pytest.mark.newest
def test_every_field_of_vllm_has_a_rule(engines):
    assert {name for name in engines[0].info.sampling if name[0] != "_"} <= sampling._RULES.keys()


@pytest.mark.parametrize("kind", ["local", "http"])
@pytest.mark.slow
def test_fuzzed_options_are_served_or_refused(request, kind):
    engine = (
        request.getfixturevalue("engines")[0] if kind == "local" else request.getfixturevalue("http_engine")
    )
    fields, draw, served = engine.info.sampling, random.Random(0), []

    def ask(options):
        options = {"max_tokens": 3, **options}
        if isinstance(options.get("n"), int) and 5 < options["n"] < 1000:
            return False  # Fine, but slow.
        try:
            completions = engine.generate([[5, 6, 7]], **options)
        except (TypeError, ValueError):
            return False
        except Exception as error:
            pytest.fail(f"{options}: {error}")
        assert len(completions) == options.get("n", 1)
        return True

    singles = [{field: value} for field in fields for value in VALUES]
    served = [single for single in singles if (kind == "local" or draw.random() < 0.2) and ask(single)]
    assert len(served) > 30
    for _ in range(150):
        ask({key: value for single in draw.sample(served, 4) for key, value in single.items()})
    assert len(engine.generate(["fine"])) == 1


def test_a_wrong_option_is_named(engines):
    with pytest.raises(TypeError, match=r"seed must be a whole number .* not 1\.0"):
        engines[0].generate(["a"], seed=1.0)
    with pytest.raises(ValueError, match="Prompt 1 has the token id -100"):
        engines[0].generate([[5], [5, -100]])


@pytest.mark.newest
def test_a_seeded_prompt_that_is_read_in_chunks_gets_the_same_reply(start_engines, engines, tied, model):
    options = {"seed": 3, "max_tokens": 12, "ignore_eos": True}
    with start_engines((tied, 1, {"max_num_batched_tokens": 32})) as [chunking]:
        with vLLMRemoteWeightUpdater([chunking, engines[0]], model) as updater:
            updater.push_weights()
        [[chunked], [whole]] = (e.generate([list(range(5, 105))], **options) for e in (chunking, engines[0]))
    assert chunked.token_ids == whole.token_ids
