"""How a run divides a GPU between its rank and its engines, for Llama 3.1 8B."""

import pytest

from torchrl_vllm import ConfigError
from torchrl_vllm.recipes import memory, sharing
from torchrl_vllm.recipes.config import make_config

WEIGHTS, TOKEN = 16.06e9, 128 << 10
LORA = {"lora.rank": 16}


@pytest.fixture
def plan(llama_8b):
    """Gives the plan, an engine's bytes, and the rank's at their peak and at rest."""

    def plan(keys, ranks=1, total=80e9, engines=1, lengths=(2000, 2000, 500)):
        config, lengths = make_config({"model": llama_8b, **keys}), memory.Lengths(*lengths)
        needs = memory.needs_of(config, "fsdp2" if ranks > 1 else None, ranks, "cuda", True)
        made = sharing.plan(config, needs, total, lengths, ranks, engines)
        peak = memory.fit(made.choice.applied_to(config), needs, 0, lengths, ranks).least
        return made, total * made.engine_options.get("gpu_memory_utilization", 0), peak, needs.at_rest

    return plan


@pytest.mark.parametrize(("keys", "ranks"), [(LORA, 1), ({}, 8), ({"mode": "async"}, 8)])
def test_side_by_side_where_both_fit(plan, keys, ranks):
    made, engine, peak, _ = plan(keys, ranks)
    assert not made.sleeps and made.engine_options["max_model_len"] == 2048
    assert WEIGHTS + 24 * 2048 * TOKEN + 2e9 < engine <= 72.1e9 - peak


def test_by_turns_where_they_do_not(plan):
    made, engine, peak, at_rest = plan({}, 3, 70e9)
    assert made.sleeps and made.engine_options["enable_sleep_mode"]
    assert at_rest == pytest.approx(6 * WEIGHTS / 3, rel=1e-3)  # Float32 weights and AdamW's two moments.
    assert (
        peak < 63e9 < peak + WEIGHTS + 2e9 + 2048 * TOKEN + 3e9 and WEIGHTS + 2e9 < engine <= 63.1e9 - at_rest
    )


@pytest.mark.parametrize(
    ("keys", "ranks", "total", "message"),
    [
        (
            LORA,
            1,
            48e9,
            r"48 GB cannot hold a rank.* 1 engine of .*16\.1 of weights.* the rank keeps 32\.\d GB",
        ),
        ({}, 1, 80e9, "take 128 GB; for less, set lora.rank"),
        ({"mode": "async"}, 3, 70e9, "With mode set to sync, they could take turns"),
    ],
)
def test_a_refusal_has_the_arithmetic(plan, keys, ranks, total, message):
    with pytest.raises(ConfigError, match=message):
        plan(keys, ranks, total)


def test_two_engines_on_a_gpu_each_have_their_weights(plan):
    _, engine, peak, _ = plan({"engine.count": 2}, 8, 141e9, engines=2)
    assert WEIGHTS + 2e9 < engine < (0.9 * 141e9 - peak) / 2


def test_an_agent_gets_the_context_that_fits(plan):
    made, engine, _, _ = plan({**LORA, "agent": "a.py:f"}, lengths=(500, 131_072, 131_072))
    assert made.engine_options["max_model_len"] == -1 and engine > WEIGHTS + 32_768 * TOKEN + 5e9


def test_the_users_own_figures_count(plan):
    assert plan({**LORA, "engine.options.gpu_memory_utilization": 0.25})[1] == 20e9
    assert plan({**LORA, "engine.options.max_model_len": 65_536})[1] > WEIGHTS + 65_536 * TOKEN + 2e9
    assert not plan({**LORA, "trainer.memory_gb": 60}, total=48e9)[0].sleeps


def test_an_engine_on_its_own_gpu_gets_only_the_length(plan):
    assert plan(LORA, engines=0)[0].engine_options == {"max_model_len": 2048}
    assert plan({**LORA, "engine.urls": "http://127.0.0.1:1"}, engines=0)[0].engine_options == {}
