import pytest
from helpers import tokenizer

from torchrl_vllm import EnginePool, vLLMRemoteWeightUpdater


@pytest.fixture
def updater(engines, model):
    with vLLMRemoteWeightUpdater(engines[0], model) as made:
        made.push_weights()
        yield made


@pytest.fixture
def pool(engines, updater):
    with EnginePool(engines[0], tokenizer=tokenizer()) as made:
        yield made


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    import scripted

    return scripted.save_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_engine(start_engines, scripted_model):
    import scripted

    with start_engines((scripted_model, 1, scripted.OPTIONS)) as [engine]:
        yield engine


@pytest.fixture
def scripted_pool(scripted_engine):
    import scripted

    with EnginePool(scripted_engine, tokenizer=scripted.tokenizer()) as made:
        yield made
