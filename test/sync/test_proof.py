"""``verify()`` where log-probabilities alone prove too little, and weights that come by other means."""

import pytest
import torch
from helpers import SMALL, gap, load, own_llm, perturb

from torchrl_vllm import EngineError, LocalEngine, SyncError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def narrow(untied):
    with own_llm(untied, dtype="bfloat16", enable_lora=True) as started:
        yield started


def small_step(model):
    model(input_ids=torch.arange(20)[None], labels=torch.arange(20)[None]).loss.backward()
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6).step()


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


@pytest.mark.newest
def test_one_missed_step_shows_in_bfloat16(narrow, untied):
    engine, model = narrow[1], load(untied)
    with Updater(engine, model) as updater:
        assert not engine.version and updater.verify()  # The first step is missed by its checkpoint.
        for _ in range(2):
            small_step(model)
            assert updater.verify(tolerance=0.2)[engine] < 0.02
            with pytest.raises(SyncError, match=r"other values in \S+weight"):
                updater.verify()
            updater.push_weights()
            updater.verify()
    with Updater(engine, model) as updater, pytest.raises(SyncError, match="did not get this model"):
        updater.verify()
    with Updater(engine, model := with_lora(model), lora="adapter") as updater:
        updater.push_weights()
        updater.verify()
        small_step(model)
        with pytest.raises(SyncError, match=r"other values in \S+lora_"):
            updater.verify()


def test_an_engine_that_missed_a_sync_of_the_same_values_is_named(narrow, untied):
    with Updater(narrow[1], load(untied), min_engines=0) as updater:
        updater.push_weights()
        updater._fleet.engines.clear()
        version = updater.push_weights().version
        updater._fleet.engines.append(narrow[1])
        with pytest.raises(SyncError, match=f"missed version {version}"):
            updater.verify()


@pytest.mark.newest
@pytest.mark.parametrize("how", ["one value", "a packed layer"])
@pytest.mark.parametrize(
    "options", [{}, {"transport": "tcp", "staging": "none"}, {"lora": "adapter"}], ids=str
)
def test_weights_from_elsewhere_are_noticed_and_replaced_in_layers_that_did_not_change(
    narrow, untied, how, options
):
    (llm, engine), model = narrow, perturb(load(untied))
    model = with_lora(model) if "lora" in options else model
    last_block = next(name for name, _ in model.named_modules() if name.endswith("layers.1"))
    with Updater(engine, model, **options) as updater:
        updater.push_weights()
        right = engine.score([list(range(30))])
        for verifies in (False, True):
            llm.collective_rpc("load_by_other_means", args=(how,))
            assert engine.score([list(range(30))]) != right
            if verifies:
                with pytest.raises(SyncError, match=r"layers\.0\.\S+ was changed by other means"):
                    updater.verify()
            updater.push_weights()
            assert engine.score([list(range(30))]) == right
        llm.collective_rpc("load_by_other_means", args=(how,))
        perturb(model.get_submodule(last_block).self_attn.q_proj)
        updater.push_weights()
        assert updater.verify() and gap(engine, model) < 0.05
        if "lora" not in options:
            perturb(model.model.norm)
        assert updater.push_weights().bytes_sent < 20_000


def test_sampled_tokens_are_checked_too(narrow, untied):
    llm, engine = narrow
    with Updater(engine, load(untied)) as updater:
        updater.push_weights()
        llm.collective_rpc("misreport_sampled_tokens")
        try:
            with pytest.raises(SyncError, match="on sampled tokens") as caught:
                updater.verify()
        finally:
            llm.collective_rpc("sabotage", args=("nothing",))
    assert "given tokens" not in str(caught.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_speculation_on_the_cpu_is_refused_by_name(tied):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    with pytest.raises(EngineError, match=r"speculative decoding \(ngram\)"):
        LocalEngine(tied, speculative_config=speculation, **SMALL)
