"""Episodes keep token ids, under any chat template, and their rows train as they are."""

import asyncio
import copy
import time

import pytest
import torch
from helpers import CHAT_TEMPLATE, row_gap, save_tiny, saying, tokenizer
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss

from torchrl_vllm import EnginePool, EpisodeError, RemoteReplayBuffer, ReplayBufferNode

MASK, TOKENS = ("masks", "all_assistant_mask"), ("tokens", "full")
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "bos": "<|endoftext|>" + CHAT_TEMPLATE,
    "drops reasoning": CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"),
    "text after the stop": CHAT_TEMPLATE.replace("<|im_end|>\n", "<|im_end|> --\n"),
}


def user(text):
    return {"role": "user", "content": text}


def chat(episode, messages, **options):
    messages.append(asyncio.run(episode.chat(messages, **options)))
    return messages[-1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_is_one_row_under_any_template(pool, name):
    episode = pool.episode(chat_template_kwargs={"chat_template": TEMPLATES[name]})
    messages = [user("a")]
    reply = chat(episode, messages, **saying("<think>hm</think>yes"))
    knows_tags = name == "drops reasoning"
    assert (reply.get("reasoning_content"), reply["content"]) == (
        ("hm", "yes") if knows_tags else (None, "<think>hm</think>yes")
    )
    messages.append(user("b"))
    chat(episode, messages, **saying("no"))
    [row] = episode.finish(0.5).unbind(0)
    end = "<|im_end|> --\n" if name == "text after the stop" else "<|im_end|>\n"
    turns = ["user\na", "assistant\n<think>hm</think>yes", "user\nb", "assistant\nno<|im_end|>"]
    expected = "<|endoftext|>" * (name == "bos") + end.join(f"<|im_start|>{turn}" for turn in turns)
    assert tokenizer().decode(row[TOKENS]) == expected
    assert tokenizer().decode(row[TOKENS][row[MASK]]) == "<think>hm</think>yes<|im_end|>no<|im_end|>"
    assert row["finish_reason"] == "stop" and row["next", "reward"].item() == 0.5


def test_rows_hold_the_sampled_tokens_and_train_as_they_are(pool, updater, model):
    models = {updater.last_report.version: copy.deepcopy(model)}
    episode, messages = pool.episode(ignore_eos=True), [user("a")]
    chat(episode, messages, max_tokens=20)  # Random bytes, which do not survive being made into text.
    for parameter in model.parameters():
        parameter.data.mul_(1.1)
    models[updater.push_weights().version] = model
    messages.append(user("b"))
    chat(episode, messages, max_tokens=5)
    chat(episode, [user("a summary instead")], max_tokens=3)
    rows = episode.finish(1)
    assert [int(row[MASK].sum()) for row in rows.unbind(0)] == [25, 3]
    assert rows["weight_version"].tolist() == sorted(models) and rows[0]["finish_reason"] == "length"
    assert all(row_gap(row, models) < 1e-4 for row in rows.unbind(0))
    with ReplayBufferNode(4) as node:
        RemoteReplayBuffer(node.serve()).extend(rows)
        batch = node[:].set("advantage", torch.ones(2, 1, 1))
    actor = TransformersWrapper(model, tokenizer=tokenizer(), input_mode="tokens", generate=False)
    loss = GRPOLoss(actor, masking_strategy="rlhf")
    assert loss(batch[1:]).loss_objective.item() == pytest.approx(-1, abs=1e-3)  # Every ratio is 1.
    loss(batch).loss_objective.backward()
    assert model.lm_head.weight.grad.abs().sum() > 0


def test_a_fork_trains_on_no_token_twice(pool):
    episode, messages = pool.episode(max_tokens=4, ignore_eos=True), [user("a")]
    chat(episode, messages)
    for text in "bc":
        chat(episode, [*messages, user(text)], max_tokens=100)
    assert [int(row[MASK].sum()) for row in episode.finish(0).unbind(0)] == [8, 4]


def test_misuse_is_named_and_loses_nothing(engines, updater):
    with EnginePool(engines[0], max_episodes=1, episode_expiry=1.5) as pool:
        episode = pool.episode()
        with pytest.raises(EpisodeError, match="max_episodes"):
            pool.episode()
        chat(episode, [user("a")], max_tokens=1)
        with pytest.raises(ValueError, match="limit is 256"):
            chat(episode, [user("a" * 300)])
        with pytest.raises(ValueError, match="finite"):
            episode.finish(float("nan"))
        assert len(episode.finish(0)) == 1
        with pytest.raises(EpisodeError, match="has finished"):
            episode.finish(0)
        abandoned = pool.episode()
        time.sleep(1.7)
        pool.episode()
        with pytest.raises(EpisodeError, match="expired"):
            chat(abandoned, [user("a")])


@pytest.mark.gpu(1)  # vLLM gives them only from its second model runner, which needs Triton.
def test_an_moes_rows_have_the_routed_experts(start_engines, tmp_path):
    from helpers import load

    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
    path = save_tiny(tmp_path, "qwen3_moe", **sizes)
    with (
        start_engines((path, 1, {"enable_return_routed_experts": True})) as engines,
        EnginePool(engines) as pool,
    ):
        episode, messages = pool.episode(max_tokens=4), [user("a")]
        chat(episode, messages)
        chat(episode, [*messages, user("b")])
        [row] = episode.finish(0).unbind(0)
    logits = load(path)(row[TOKENS][None, :-1], output_router_logits=True).router_logits
    expected = torch.stack(logits, 1).topk(2).indices.sort().values
    assert (row["routed_experts"].long().sort().values == expected).float().mean() > 0.98
