"""vLLMPolicy against TorchRL's own wrapper, and its routing."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from collector_parts import chat_env
from helpers import CHAT_TEMPLATE, logprobs, perturb, tokenizer, wait_until
from tensordict import TensorDict, lazy_stack
from torchrl.data.llm import History
from torchrl.modules.llm import TransformersWrapper, vLLMWrapper
from torchrl.modules.llm.policies import ChatHistory, Text, Tokens
from torchrl.objectives.llm import GRPOLoss

from torchrl_vllm import TokenActor, micro_batches, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

EOS = 2


def tokens(*prompts, field="prompt"):
    return lazy_stack([TensorDict(tokens=Tokens(**{field: torch.tensor(prompt)})) for prompt in prompts])


def inputs(mode, field):
    if mode == "tokens":
        return tokens([5, 6, 7], [8, 9, 10], field=field)
    if mode == "text":
        return lazy_stack([TensorDict(text=Text(**{field: text})) for text in ("one", "three")])
    reply = [{"role": "assistant", "content": "ok"}] * (field == "full")
    chats = History.from_chats([[{"role": "user", "content": text}, *reply] for text in ("one", "three")])
    return TensorDict(history=ChatHistory(**{field: chats}, batch_size=[2]), batch_size=[2])


@pytest.mark.parametrize("mode", ["history", "text", "tokens"])
@pytest.mark.parametrize("generate", [True, False])
@pytest.mark.parametrize("pad_output", [False, True])
def test_it_yields_the_keys_of_torchrls_wrapper(engines, mode, generate, pad_output):
    options = {"input_mode": mode, "generate": generate, "pad_output": pad_output, "tokenizer": tokenizer()}
    options["generate_kwargs"] = {"max_new_tokens": 3, "temperature": 0.0}
    policy = vLLMPolicy(engines[0], **options)
    if mode == "history":  # When padding one, the stock wrapper drops real <|im_end|> tokens, or raises.
        options["pad_output"] = False
    # The stock wrapper, reading the same engine's replies.
    stock = vLLMWrapper(policy.model, **options, chat_template=CHAT_TEMPLATE if generate else None)
    stock._call_generate = policy._call_generate
    ours, theirs = (wrapper(inputs(mode, "prompt" if generate else "full")) for wrapper in (policy, stock))
    for mine, other in zip(ours.unbind(0), theirs.unbind(0), strict=True):
        assert set(mine.keys(True, True)) == {*other.keys(True, True), "weight_version"}
        assert not generate or mine["finish_reason"] in ("length", "stop")
        if not (pad_output and mode == "history"):
            key = ("tokens", "response" if generate else "full")
            assert mine[key].tolist() == other[key].tolist()
    assert ours["weight_version"].tolist() == [engines[0].version] * 2


@pytest.mark.parametrize("pad_output", [False, True])
def test_real_tokens_that_equal_the_pad_token_are_kept(engines, model, pad_output):
    prompts = [[5, EOS, 7, 9], [EOS, EOS, 8, 4] if pad_output else [8, 4]]
    with Updater(engines[0], model) as updater:
        updater.push_weights()
    policy = vLLMPolicy(
        engines[0], input_mode="tokens", pad_output=pad_output, generate_kwargs={"max_new_tokens": 3}
    )
    for row, prompt in zip(policy(tokens(*prompts)).unbind(0), ([5, EOS, 7, 9], [8, 4]), strict=True):
        real = row["masks", "all_attention_mask"]
        full = row["tokens", "full"][real].tolist()
        assert full[: len(prompt)] == prompt
        assert (row["log_probs", "full"][real][1:] - logprobs(model, full)).abs().max() < 1e-4


def test_options_that_the_stock_wrapper_drops_arrive(engines):
    def generate(**options):
        policy = vLLMPolicy(
            engines[0], input_mode="tokens", generate_kwargs={"max_new_tokens": 8, "seed": 1, **options}
        )
        return copy.deepcopy(policy)(tokens([5, 6]))["tokens", "response"][0].tolist()

    first = generate(ignore_eos=True)
    assert generate(ignore_eos=True) == first
    assert generate(stop_token_ids=first[:1]) == first[:1]
    assert len(generate(stop_token_ids=first[:1], min_tokens=3)) >= 3
    with pytest.raises(ValueError, match="'temprature'"):
        generate(temprature=1)


def test_a_prompts_samples_stay_together_and_stale_engines_are_avoided(engines, model):
    policy = vLLMPolicy(engines, input_mode="tokens", num_samples=2, generate_kwargs={"max_new_tokens": 2})
    with Updater(engines, model) as updater:
        version = updater.push_weights().version
        before = [engine.stats()["prompt_tokens"] for engine in engines]
        assert policy(tokens([5], [6, 7], [5], [6, 7]))["weight_version"].tolist() == [[version] * 2] * 4
        assert sorted(e.stats()["prompt_tokens"] - n for e, n in zip(engines, before, strict=True)) == [4, 8]
        updater.remove_engine(engines[0])
        updater.push_weights()
        assert policy(tokens([5], [6]))["weight_version"].unique().tolist() == [version + 1]


@pytest.mark.parametrize("in_flight", ["abort", "keep"])
def test_a_sync_during_a_call(engines, model, in_flight):
    options = {"max_new_tokens": 250, "ignore_eos": True}
    policy = vLLMPolicy(engines[0], input_mode="tokens", generate_kwargs=options, return_token_versions=True)
    with Updater(engines[0], model, in_flight=in_flight) as updater, ThreadPoolExecutor() as pool:
        old = updater.push_weights().version
        call = pool.submit(policy, tokens(*[[5, 6]] * 8))
        wait_until(lambda: engines[0].status(5).load)
        engines[0].generate([[5]], max_tokens=2)
        updater.push_weights(perturb(model))
        row = call.result(60)[0]
    assert len(row["token_versions"]) == len(row["tokens", "response"]) == 250
    assert row["token_versions"].unique().tolist() == [old, old + 1]
    assert row["weight_version"] == row["token_versions"][0]


def test_a_multi_turn_chat_with_a_tool_feeds_grpo(engines, model):
    from torchrl.envs import Transform

    class Tool(Transform):
        def _step(self, tensordict, next_tensordict):
            result = History(role="tool", content="42").expand(2)
            next_tensordict["history"].prompt = next_tensordict["history"].prompt.append(
                result, inplace=False
            )
            return next_tensordict

    with Updater(engines, model) as updater:
        updater.push_weights()
    policy = vLLMPolicy(engines, generate_kwargs={"max_new_tokens": 4})
    last = chat_env().append_transform(Tool()).rollout(2, policy)[:, -1]
    assert list(last[0]["history"].full.role) == ["user", "assistant", "tool", "assistant"]
    actor = TransformersWrapper(
        model, tokenizer=tokenizer(), input_mode="tokens", generate=False, pad_output=False
    )
    loss = GRPOLoss(actor, masking_strategy="generic")(
        last.set("advantage", torch.tensor([1.0, -1]).view(2, 1, 1))
    )
    loss.loss_objective.backward()
    assert model.lm_head.weight.grad.abs().sum() > 0


def test_a_policys_rows_feed_our_actor(engines, model):
    with Updater(engines, model) as updater:
        updater.push_weights()
    policy = vLLMPolicy(engines, generate_kwargs={"max_new_tokens": 4}, retokenize=False)
    last = chat_env().rollout(1, policy)[:, -1].set("advantage", torch.tensor([1.0, -0.5]).view(2, 1, 1))
    ours = TokenActor(model)
    [(batch, _)] = micro_batches(last, ours)
    found = ours.get_dist(batch)
    for own, mask, row in zip(
        found.log_prob(batch["tokens", "full"]), found.mask, last.unbind(0), strict=True
    ):
        expected = logprobs(model, row["tokens", "full"].tolist())[
            row["masks", "all_assistant_mask"][1:].bool()
        ]
        assert len(expected) and own[mask].tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    assert GRPOLoss(ours)(batch).loss_objective.item() == pytest.approx(
        GRPOLoss(ours)(last).loss_objective.item()
    )


def with_bos():
    from tokenizers import processors

    marked = copy.deepcopy(tokenizer())
    marked.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    return marked


@pytest.mark.parametrize("special", [True, False])
def test_text_gets_the_special_tokens_that_were_asked_for(engines, model, special):
    options = {"tokenizer": with_bos(), "tokenizer_kwargs": {"add_special_tokens": special}}
    policy = vLLMPolicy(engines[0], input_mode="text", generate_kwargs={"max_new_tokens": 1}, **options)
    with Updater(engines[0], model) as updater:
        updater.push_weights()
    row = policy(inputs("text", "prompt"))[0]
    fed = [0] * special + tokenizer().encode("one") + row["tokens", "response"].tolist()
    assert row["log_probs", "response"].tolist() == pytest.approx(
        logprobs(model, fed)[-1:].tolist(), abs=1e-4
    )


@pytest.mark.parametrize("generate", [True, False])
def test_masked_padding_is_never_fed(engines, generate):
    key = ("tokens", "prompt" if generate else "full")
    ids = torch.tensor([[EOS, EOS, 7, 9], [5, EOS, 7, 9]])
    batch = TensorDict({key: ids, "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])}, [2])
    policy = vLLMPolicy(
        engines[0], input_mode="tokens", generate=generate, generate_kwargs={"max_new_tokens": 1}
    )
    rows = policy(batch).unbind(0)
    assert [row["tokens", "full"].tolist()[: -1 if generate else None] for row in rows] == [
        [7, 9],
        ids[1].tolist(),
    ]


def test_a_history_is_scored_under_the_models_own_template(engines):
    own = copy.deepcopy(tokenizer())
    own.chat_template = "SYSTEM " + CHAT_TEMPLATE
    chat = [{"role": role, "content": "ok"} for role in ("user", "assistant", "user", "assistant")]
    batch = TensorDict(history=ChatHistory(full=History.from_chats([chat]), batch_size=[1]), batch_size=[1])
    row = vLLMPolicy(engines[0], tokenizer=own, generate=False)(batch)[0]
    assert row["tokens", "full"].tolist() == own.apply_chat_template(chat, return_dict=False)
    assert own.decode(row["tokens", "full"][row["masks", "all_assistant_mask"]]) == "ok<|im_end|>" * 2


def test_the_likeliest_tokens_are_written_when_asked_for(engines):
    options = {"max_new_tokens": 2, "logprobs": 5, "temperature": 0.0, "ignore_eos": True}
    row = vLLMPolicy(engines[0], input_mode="tokens", generate_kwargs=options)(tokens([5, 6]))[0]
    assert row["top_log_probs"].shape == (2, 5) and row["top_log_probs"].isfinite().all()
    assert row["top_token_ids"][:, 0].tolist() == row["tokens", "response"].tolist()
