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
