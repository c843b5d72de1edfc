"""A speculative draft goes on proposing what the model would say.

The models' blocks add nothing, so a token follows from the one before, through the last norm and the head. A draft with
the same norm and head is always right, and a stale one hardly ever.
"""

import json
import logging

import pytest
import torch
from helpers import own_llm, save_tiny
from safetensors.torch import load_file, save_file

from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="counts the steps of the CPU's model runner"
)
MOE = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
}
MTP, LENGTH = "model.layers.2.", 40
PASSES_THE_EMBEDDING = torch.eye(128, 256)


def with_idle_blocks(path):
    tensors = load_file(f"{path}/model.safetensors")
    return {name: t * 0 if "o_proj" in name or "down_proj" in name else t for name, t in tensors.items()}


def reconfigure(path, **changes):
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | changes))


def speculating(path, **speculation):
    options = {"worker_extension_cls": "drafting.Extension", "dtype": "float32"}
    return own_llm(str(path), speculative_config={"num_speculative_tokens": 1, **speculation}, **options)


def is_drafted(llm, engine, tensors):
    """Whether each step gives two tokens. They must be the model's own either way."""
    llm.collective_rpc("steps")
    [completion] = engine.generate([[5, 6, 7]], max_tokens=LENGTH, temperature=0, ignore_eos=True)
    states = (
        tensors["model.embed_tokens.weight"][[7, *completion.token_ids[:-1]]] * tensors["model.norm.weight"]
    )
    assert completion.token_ids == (states @ tensors["lm_head.weight"].T).argmax(1).tolist()
    return llm.collective_rpc("steps")[0] <= LENGTH // 2 + 2


def moved_on(tensors, *more):
    """With another embedding and head, and with the same other signs in the last norm and in ``more``."""
    signs = torch.randn(128).sign()
    shared = {name: torch.randn(300, 128) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    return tensors | shared | {name: tensors[name] * signs for name in more}


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    path = tmp_path_factory.mktemp("mtp")
    save_tiny(path, "glm4_moe", num_hidden_layers=3, head_dim=32, tie_word_embeddings=False, **MOE)
    tensors = with_idle_blocks(path)
    tensors |= {f"{MTP}{name}.weight": torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    # As in real checkpoints. The engine has one embedding and one head for both, and these must not get into them.
    tensors |= {f"{MTP}{name}.weight": torch.ones(300, 128) for name in ("embed_tokens", "shared_head.head")}
    save_file(tensors := tensors | {f"{MTP}eh_proj.weight": PASSES_THE_EMBEDDING}, path / "model.safetensors")
    reconfigure(path, num_hidden_layers=2, num_nextn_predict_layers=1)
    with speculating(path, method="mtp") as (llm, engine):
        yield llm, engine, tensors


NORMS = "model.norm.weight", f"{MTP}shared_head.norm.weight"


@pytest.mark.parametrize("options", [{}, {"transport": "tcp", "staging": "none"}], ids=["staged", "streamed"])
def test_an_mtp_head_gets_its_own_tensors(mtp, options):
    llm, engine, tensors = mtp
    torch.manual_seed(0)
    with Updater(engine, **options) as updater:
        for _ in range(2):
            updater.push_weights(tensors := moved_on(tensors, *NORMS))
            assert is_drafted(llm, engine, tensors)
        for name, drafted in zip(
            NORMS, (False, True), strict=True
        ):  # The model alone, and then the head alone.
            updater.push_weights(tensors := tensors | {name: -tensors[name]})
            assert is_drafted(llm, engine, tensors) is drafted


def test_one_that_the_trainer_lacks_is_named_and_outlasts_sleep(mtp, caplog):
    llm, engine, tensors = mtp
    with Updater(engine) as updater, caplog.at_level(logging.WARNING):
        updater.push_weights(tensors)
        assert "MTP" not in caplog.text
        llm.sleep(level=2)
        llm.collective_rpc("lose_the_draft")
        updater.push_weights(own := moved_on({n: t for n, t in tensors.items() if not n.startswith(MTP)}))
    assert "keeps the layers of its MTP draft as they are, since the trainer has none" in caplog.text
    assert is_drafted(llm, engine, own)


@pytest.mark.slow
def test_an_eagle_head_follows_what_it_shares_and_keeps_its_own_layers(tmp_path):
    model, head = tmp_path / "model", tmp_path / "head"
    for path, layers in ((model, 2), (head, 1)):
        save_tiny(path, num_hidden_layers=layers, tie_word_embeddings=False)
    save_file(tensors := with_idle_blocks(model), model / "model.safetensors")
    own = {name.removeprefix("model."): t for name, t in with_idle_blocks(head).items() if "layers" in name}
    del own["layers.0.input_layernorm.weight"]
    save_file(own | {"fc.weight": PASSES_THE_EMBEDDING}, head / "model.safetensors")
    with speculating(model, method="eagle", model=str(head)) as (llm, engine), Updater(engine) as updater:
        [before] = llm.collective_rpc("weights")
        updater.push_weights(tensors := moved_on({name: 2 * tensor for name, tensor in tensors.items()}))
        [after] = llm.collective_rpc("weights")
        assert is_drafted(llm, engine, tensors)
    changed = {name for name in before if name.startswith("draft.") and before[name] != after[name]}
    assert changed == {"draft.model.embed_tokens.weight", "draft.lm_head.weight"}
