"""Real TRL and a plain transformers.Trainer, on the shared engines."""

import pickle
import statistics

import datasets
import pytest
import toy_task
from helpers import PROBES, gap, load, tokenizer, torchrun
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


def make(path, folder, engines, peft_config=None, **settings):
    sizes = {"num_generations": 12, "per_device_train_batch_size": 24, "max_completion_length": 6}
    settings = {"learning_rate": 3e-3, "gradient_checkpointing": False, **sizes, **QUIET, **settings}
    data = datasets.Dataset.from_list([{"prompt": f"say {n}" + "!" * n} for n in range(8)])
    options = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": peft_config}
    return GRPOTrainer(load(path), letters, GRPOConfig(str(folder), **settings), engines=engines, **options)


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
    from pathlib import Path

    path, folder = sys.argv[1], Path(sys.argv[2])
    own = [pickle.loads((folder / "engine").read_bytes())] if os.environ["RANK"] == "0" else []
    # Groups of 12 straddle the ranks.
    ranked = make(path, folder, own, max_steps=3, per_device_train_batch_size=18, use_cpu=True)
    ranked.train()
    assert ranked.accelerator.num_processes == 2
    check_in_step(ranked)
