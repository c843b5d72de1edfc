"""Real TRL and a plain transformers.Trainer, on the shared engines."""

import copy
import pickle
import statistics
from pathlib import Path

import datasets
import pytest
import toy_task
import trl
from helpers import CHAT_TEMPLATE, PROBES, gap, load, tokenizer, torchrun
from peft import LoraConfig
from transformers import Trainer, TrainingArguments
from trl import GRPOConfig

from torchrl_vllm import ConfigError, vLLMRemoteWeightUpdater
from torchrl_vllm.integrations import SyncCallback
from torchrl_vllm.integrations.trl import GRPOTrainer

QUIET = {
    "report_to": [],
    "disable_tqdm": True,
    "logging_steps": 1,
    "bf16": False,
    "dataloader_pin_memory": False,
}


def letters(completions, **_):
    return [toy_task.letters(completion) for completion in completions]


def make(path, folder, engines, peft_config=None, reward=letters, **settings):
    sizes = {"num_generations": 12, "per_device_train_batch_size": 24, "max_completion_length": 6}
    settings = {"learning_rate": 3e-3, "gradient_checkpointing": False, **sizes, **QUIET, **settings}
    data = datasets.Dataset.from_list([{"prompt": f"say {n}" + "!" * n} for n in range(8)])
    options = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": peft_config}
    return GRPOTrainer(load(path), reward, GRPOConfig(str(folder), **settings), engines=engines, **options)


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def check_in_step(trainer):
    """TRL's own comparison of the engines with the trainer, at every step."""
    assert (
        max(logged(trainer, "sampling/sampling_logp_difference/max"))
        < 1e-4
        < max(logged(trainer, "grad_norm"))
    )


def test_it_learns_and_a_resumed_run_syncs_first(engines, tied, tmp_path):
    trainer = make(tied, tmp_path, engines, max_steps=24, save_steps=22, lr_scheduler_type="constant")
    trainer.train()
    rewards = logged(trainer, "reward")
    assert statistics.fmean(rewards[-6:]) > statistics.fmean(rewards[:6]) + 0.3
    check_in_step(trainer)
    assert all(gap(engine, trainer.model) < 1e-4 for engine in engines)
    resumed = make(tied, tmp_path, engines[0], max_steps=23, save_strategy="no")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-22"))
    assert len(logged(resumed, "reward")) == 23 and gap(engines[0], resumed.model) < 1e-4
    check_in_step(resumed)


def test_lora_with_accumulation_and_evaluation(lora_engines, untied, tmp_path):
    lora = LoraConfig(r=4, target_modules="all-linear")
    settings = {
        "max_steps": 3,
        "gradient_accumulation_steps": 2,
        "beta": 0.1,
        "per_device_eval_batch_size": 12,
    }
    trainer = make(untied, tmp_path, lora_engines, lora, **settings)
    trainer.train()
    check_in_step(trainer)
    assert gap(lora_engines[1], trainer.model) < 1e-4 < gap(lora_engines[1], load(untied))
    assert (
        trainer.evaluate(trainer.train_dataset.take(1))["eval_sampling/sampling_logp_difference/max"] < 1e-4
    )


def test_engines_that_would_bias_the_correction_are_refused(engines, tied, tmp_path):
    with pytest.raises(ConfigError, match="processed_logprobs"):
        make(tied, tmp_path, engines, temperature=0.7).train()


@pytest.mark.parametrize(
    "settings",
    [{"loss_type": "vespo"}, {"repetition_penalty": 1.1}, {"vllm_structured_outputs_regex": "a", "top_k": 5}],
)
def test_what_trl_refuses_under_use_vllm_is_refused(engines, tied, tmp_path, settings):
    with pytest.raises(ConfigError, match="vllm_importance_sampling"):
        make(tied, tmp_path, engines, **settings)


def test_a_seed_top_p_and_a_constraint_leave_the_ratio_at_1(start_engines, tied, tmp_path, caplog):
    seen = []

    def noting(completions, completion_ids, **_):
        seen.extend(map(tuple, completion_ids))
        return letters(completions)

    extra = {"seed": 3, "temperature": 0.1, "presence_penalty": 1, "allowed_token_ids": list(range(3, 150))}
    settings = {"max_steps": 2, "top_p": 0.3, "temperature": 0.7, "generation_kwargs": extra}
    with start_engines((tied, 1, {"logprobs_mode": "processed_logprobs"})) as engines:
        trainer = make(tied, tmp_path, engines, reward=noting, **settings)
        trainer.train()
    check_in_step(trainer)
    assert len(set(seen)) == len(seen) == 48 and max(map(max, seen)) < 150
    assert logged(trainer, "sampling/importance_sampling_ratio/min") == pytest.approx([1, 1], abs=1e-3)
    assert caplog.text.count("Overriding presence_penalty, temperature, top_p") == 1


def test_it_syncs_only_before_it_generates_and_at_the_end(engines, tied, tmp_path):
    with vLLMRemoteWeightUpdater(engines[0]) as updater:
        before = updater.push_weights(load(tied)).version
        trainer = make(tied, tmp_path, updater, max_steps=6, num_iterations=3, num_generations=4)
        trainer.train()
    assert engines[0].version == before + 3 and gap(engines[0], trainer.model) < 1e-4


def test_a_tool_result_beyond_the_engines_context_ends_only_its_conversation(engines, tied, tmp_path):
    def look() -> str:
        """Looks something up."""
        calls.append(1)
        return "long " * 50

    calls, qwen, model = [], copy.deepcopy(tokenizer()), load(tied, max_position_embeddings=4096)
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    qwen.chat_template = template
    trl.chat_template_utils.add_response_schema(qwen)
    qwen.chat_template = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls or '' }}")
    saying = {
        "structured_outputs": {"choice": ['<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>']}
    }
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1000}
    settings = {"max_steps": 1, "generation_kwargs": saying, "vllm_importance_sampling_correction": False}
    data = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "Look."}]}])
    options = {"train_dataset": data, "processing_class": qwen, "tools": [look], "engines": engines[0]}
    arguments = GRPOConfig(str(tmp_path), **sizes, **settings, **QUIET)
    trainer = GRPOTrainer(model, lambda completions, **_: [0, 1], arguments, **options)
    assert trainer.train().global_step == 1 and len(calls) == 2


@pytest.mark.slow
def test_two_ranks(engines, tied, tmp_path):
    (tmp_path / "engine").write_bytes(pickle.dumps(engines[0]))
    torchrun(__file__, tied, tmp_path)
    assert gap(engines[0], load(tmp_path / "checkpoint-3")) < 1e-4 < gap(engines[0], load(tied))


def test_the_callback_syncs_any_trainer(engines, model, tmp_path):
    settings = TrainingArguments(str(tmp_path), max_steps=2, learning_rate=1e-2, save_strategy="no", **QUIET)
    data = [{"input_ids": PROBES[0], "labels": PROBES[0]}]
    with vLLMRemoteWeightUpdater(engines) as updater:
        Trainer(model, settings, train_dataset=data, callbacks=[SyncCallback(updater)]).train()
        assert all(gap(engine, model) < 1e-4 for engine in engines)


if __name__ == "__main__":
    import os
    import sys

    path, folder = sys.argv[1], Path(sys.argv[2])
    own = [pickle.loads((folder / "engine").read_bytes())] if os.environ["RANK"] == "0" else []
    # Groups of 12 straddle the ranks.
    ranked = make(path, folder, own, max_steps=3, per_device_train_batch_size=18, use_cpu=True)
    ranked.train()
    assert ranked.accelerator.num_processes == 2
    check_in_step(ranked)


def test_a_lone_process_keeps_its_models_off_the_gpus_of_its_engines(simulated, tied, tmp_path, monkeypatch):
    """There are four. TRL would spread over all, and refuses a model that is on only one."""
    from accelerate.state import AcceleratorState

    asked = []

    def load_on_first(path, **options):
        asked.append(options.get("device_map", "auto"))
        return load(path).cuda()

    monkeypatch.setattr("trl.trainer.grpo_trainer.create_model_from_path", load_on_first)
    monkeypatch.setattr("transformers.training_args.is_torch_cuda_available", lambda: True, raising=False)
    data = datasets.Dataset.from_dict({"prompt": ["a", "b"]})
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        settings = GRPOConfig(str(tmp_path), beta=0.1, **QUIET)
        assert settings.n_gpu == 4
        trainer = GRPOTrainer(tied, letters, settings, train_dataset=data, engines=["unused"])
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert asked == [{"": 0}] * 2 and trainer.args.n_gpu == 1 and settings.model_init_kwargs is None
