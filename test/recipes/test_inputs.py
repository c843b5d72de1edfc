"""What users type: configuration, prompts and rewards."""

import contextlib
import json

import pytest
import torch
from helpers import PROBES, load, logprobs, save_tiny, tokenizer
from recipe_parts import read_prompts, rewards_of, shown

from torchrl_vllm import ConfigError
from torchrl_vllm.cli import main
from torchrl_vllm.recipes.config import make_config, parse_arguments
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.recipes.task import Task

ROWS = [{"answer": "3", "prompt": "Café: 1, 2?"}, {"answer": "7", "prompt": "3 + 4?"}]


def test_flags_override_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "steps: 5\noptimizer:\n  lr: 1e-5\nlora.rank: 4\nengine:\n  options: {dtype: half}\nsync:\n"
    )
    flags = [
        "--steps=7",
        "--output-dir",
        "007",
        "--engine.options.max_num_seqs",
        "8",
        "--loggers",
        "csv,wandb",
    ]
    config = parse_arguments([str(tmp_path / "c.yaml"), *flags])
    assert (config.steps, config.optimizer.lr, config.lora.rank, config.output_dir) == (7, 1e-5, 4, "007")
    assert (config.engine.options, config.loggers) == ({"dtype": "half", "max_num_seqs": 8}, ["csv", "wandb"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stpes", "3"], "Did you mean steps?"),
        (["--lr", "1e-4"], "Did you mean optimizer.lr?"),
        (["--steps", "1.5"], "steps must be a whole number"),
        (["--steps", "0"], "steps must be above 0"),
        (["--steps"], "needs a value"),
        (["--mode", "asynch"], "Did you mean async?"),
        (["--encoding", "klingon"], "encoding cannot be 'klingon'"),
        (["missing.yaml"], "Cannot read missing.yaml"),
        (["--reward", "nowhere:f"], "Cannot import the reward"),
        (["--reward", "textwrap:dedent"], "asks for 'text'"),
    ],
)
def test_mistakes_are_named_before_anything_starts(arguments, message, capsys):
    assert main(["train", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", 'prompt,answer\n"Café: 1, 2?",3\n3 + 4?,7', "utf-8"),
        ("a.csv", "My sums\r\n\r\n Answer ;PROMPT;\r\n3;Café: 1, 2?;\r\n;;\r\n7;3 + 4?;\r\n", "cp1252"),
        ("a.txt", "prompt\tanswer\nCafé: 1, 2?\t3\n3 + 4?\t7\n", "utf-16"),
        (
            "a.jsonl",
            '{"prompt": "Café: 1, 2?", "answer": "3"}\r\n\r\n{"prompt": "3 + 4?", "answer": "7"}',
            "utf-8-sig",
        ),
        (
            "a.json",
            '[{"Prompt": "Café: 1, 2?", "answer": "3"},\n {"prompt": "3 + 4?", "answer": "7"}]',
            "utf-8",
        ),
    ],
)
def test_prompt_files_as_they_are_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name, encoding="cp1252" if encoding == "cp1252" else "utf-8") == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer\n1, 2?,3\n", "line 2: 3 values for 2 columns"),
        ("a.csv", "question,answer\na,1\n", "no column 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"promt": "b"}', "line 2: there is no 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": }', "line 2: not JSON"),
        ("a.jsonl", "", "no prompts"),
        ("a.csv", 'prompt\na\n"b\nc\nd\n', "line 3: a quote is not closed"),
        ("a.csv", 'answer,prompt\n1,"a\n2,b\n3,"c, d"\n', "line 2: a quote is not closed"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: two keys read as 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' has two values"),
        ("a.json", '[{"prompt": "a"}, {"prompt": ""}]', "line 1, item 2: the prompt must be"),
    ],
)
def test_broken_prompt_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / name)


def test_help_gives_meanings_and_a_hint_is_never_a_key_of_another_meaning(capsys):
    with contextlib.suppress(SystemExit):
        main(["train", "--help"])
    assert "(TRL's beta)" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"no key optimizer\.beta\. train --help"):
        make_config({"optimizer.beta": 0.1})


def test_options_reach_the_chat_template():
    template = "{{ messages[-1].content }}{{ ending }}"
    task = Task(make_config({"rollout.chat_template_kwargs": {"chat_template": template, "ending": "!"}}))
    assert shown(task, tokenizer()) == "What is 0 + 0?!"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "prompt",
    ["é", "½ + ¼", "£5 ÷ 2", "déjà vu", "é à è ù", "Äiti söi jäätelöä", "ação", "<meta charset=koi8-r> ß"],
)
def test_short_files_keep_their_text(tmp_path, prompt, encoding):
    """A byte-order mark outranks the key."""
    (tmp_path / "a.csv").write_bytes(f"prompt\n{prompt}".encode(encoding))
    key = "utf-8" if encoding == "utf-8" else "cp1252"
    assert read_prompts(tmp_path / "a.csv", encoding=key) == [{"prompt": prompt}]


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        *(("Привет", "cp1251"), ("Что это?", "cp1251"), ("Πόσο κάνει", "cp1253"), ("二加二等于几", "gbk")),
        *(("Ile to pięć?", "cp1250"), ("Café", "cp1252")),
    ],
)
def test_a_legacy_encoding_is_refused_until_the_key_names_it(tmp_path, prompt, encoding):
    (tmp_path / "a.csv").write_bytes(f"prompt,answer\n{prompt},1".encode(encoding))
    keys = dict.fromkeys(["prompts", "validation"], str(tmp_path / "a.csv"))
    with pytest.raises(ConfigError, match=r"a\.csv, line 2: .*Save it as UTF-8, or set encoding"):
        Task(make_config(keys))
    task = Task(make_config({**keys, "encoding": encoding}))
    assert task.prompts[0].row["prompt"] == task.validation[0].row["prompt"] == prompt


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt,answer\na,1\nb,2\nTotal,3\n", "ab"),
        ("prompt;answer\na;1\nGrand total:;1.234,5 €\nb;2\n", "ab"),
        ("id,prompt,answer\n1,a,1\nSumme,,1\n", "a"),
        ("prompt\na\nTOTAL\n", "a"),
        ("prompt\nsum\na\n", ["sum", "a"]),
        (
            "prompt,answer\n1 + 1,sum\nTotal of 1 and 1?,2\ntotal,gesamt",
            ["1 + 1", "Total of 1 and 1?", "total"],
        ),
    ],
)
def test_a_spreadsheets_totals_are_no_prompt(tmp_path, caplog, text, prompts):
    (tmp_path / "a.csv").write_text(text)
    assert [row["prompt"] for row in read_prompts(tmp_path / "a.csv")] == list(prompts)
    assert ("spreadsheet's totals" in caplog.text) == isinstance(prompts, str)


def task_for(tmp_path, name, text, **keys):
    (tmp_path / name).write_text(text)
    return Task(make_config({"prompts": str(tmp_path / name), "held_out": 0, **keys}))


@pytest.mark.parametrize(
    ("delimiter", "answers", "expected"),
    [
        (";", ["0,125"], [0.125]),
        (";", ["1,5", "1,200", "1.200"], [1.2, 1.5, 1200]),
        (";", ["1.5", "1,200"], [1.5, 1200]),
        (";", ["1.234,5", "3"], [3, 1234.5]),
        (",", ['"1,200"', "1.125", "1.2E+03"], [1.125, 1200, 1200]),
        (";", ["\u22127", ".5", "1\u00a0200"], [-7, 0.5, 1200]),
        (";", ["3", "1,200"], "line 3: the answer '1,200' could be 1.2 or 1200"),
        (";", ["three"], "line 2: the default reward needs numbers"),
    ],
)
def test_decimal_commas(tmp_path, delimiter, answers, expected):
    text = "\n".join([f"prompt{delimiter}answer", *(f"q{delimiter}{answer}" for answer in answers)])
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            task_for(tmp_path, "a.csv", text)
        return
    task = task_for(tmp_path, "a.csv", text)
    order = sorted(range(len(answers)), key=lambda n: task.prompts[n].row["answer"])
    for number, value in zip(order, expected, strict=True):
        assert rewards_of(task, [f"It is {value}.", "125"], number) == [1, 0]


@pytest.mark.parametrize("content", ["2", [{"type": "text", "text": "2"}]])
def test_reference_answers_stay_out_of_the_prompt(tmp_path, caplog, content):
    chat = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": content}]
    task = task_for(tmp_path, "a.jsonl", json.dumps({"prompt": chat, "completion": "two"}))
    assert [p.row for p in task.prompts] == [{"prompt": chat[:1], "answer": 2, "reference_completion": "two"}]
    assert "line 1: the chat ends with the assistant" in caplog.text and "'completion'" in caplog.text


def test_quoted_engine_options_take_the_type_of_vllms_field():
    given = {
        "max_model_len": "256",
        "gpu_memory_utilization": "0.5",
        "enforce_eager": "false",
        "revision": "12",
    }
    options = make_config({"engine": {"options": given}}).engine.options
    assert options == {**given, "max_model_len": 256, "gpu_memory_utilization": 0.5, "enforce_eager": False}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss dapo", "set optimizer.loss to dapo"),
        ("--optimizer.loss mine.py:f", "set loss to mine.py:f"),
        ("--optimizer.ratio_mask 0.5", "must be above 1"),
        ("--optimizer.ratio_cap 2 --optimizer.loss cispo", "Set optimizer.clip_epsilon_high"),
        ("--optimizer.minibatches 5", "only 4 groups"),
        ("--evaluation.samples_per_prompt 4 --evaluation.temperature 0", "all alike"),
        ("--rollout.dynamic_sampling often", "true or false"),
        ("--advantage math:atan2", r"must take \(rewards\)"),
    ],
)
def test_keys_of_a_reasoning_run_that_cannot_work_are_refused_before_it_starts(flags, message):
    with pytest.raises(ConfigError, match=message):
        Task(parse_arguments(flags.split()))


def test_gradient_checkpointing_brings_no_dropout(tmp_path):
    path = save_tiny(tmp_path, attention_dropout=0.5)
    learner = Learner(
        make_config({"model": path, "trainer.gradient_checkpointing": True}), torch.device("cpu")
    )
    assert learner.model.training and learner.model.is_gradient_checkpointing
    assert logprobs(learner.model, PROBES[0]).equal(logprobs(load(path), PROBES[0]))
