"""What users type: configuration, prompts and rewards."""

import contextlib
import json

import pytest
import torch
from helpers import PROBES, load, logprobs, save_tiny, tokenizer

from torchrl_vllm import ConfigError
from torchrl_vllm.cli import main
from torchrl_vllm.recipes import supervisor
from torchrl_vllm.recipes.config import make_config, parse_arguments
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.recipes.prompts import read_prompts
from torchrl_vllm.recipes.task import Task, last_number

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
    assert read_prompts(str(tmp_path / name), "prompt") == ROWS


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
        read_prompts(str(tmp_path / name), "prompt")


def test_help_gives_meanings_and_a_hint_is_never_a_key_of_another_meaning(capsys):
    with contextlib.suppress(SystemExit):
        main(["train", "--help"])
    assert "(TRL's beta)" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"no key optimizer\.beta\. train --help"):
        make_config({"optimizer.beta": 0.1})


def test_options_reach_the_chat_template():
    template = "{{ messages[-1].content }}{{ ending }}"
    task = Task(make_config({"rollout.chat_template_kwargs": {"chat_template": template, "ending": "!"}}))
    assert tokenizer().decode(task.tokens({"prompt": "hi"}, tokenizer())) == "hi!"


def test_the_built_in_task_keeps_its_held_out_prompts_out():
    task = Task(make_config({}))
    trained = {row["prompt"] for number in range(40) for row in task.batch(number)}
    assert (len(trained), len(task.held_out)) == (80, 20)
    assert trained.isdisjoint(row["prompt"] for row in task.held_out)
    assert last_number("1,200", "1.2E+03") == 1
    assert [last_number(text, 12) for text in ("5 + 7 = 12.", "12 or 13", "none", "1,012", "12.0")] == [
        1,
        0,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "prompt",
    ["é", "½ + ¼", "£5 ÷ 2", "déjà vu", "é à è ù", "Äiti söi jäätelöä", "ação", "<meta charset=koi8-r> ß"],
)
def test_short_files_keep_their_text(tmp_path, prompt, encoding):
    (tmp_path / "a.csv").write_bytes(f"prompt\n{prompt}".encode(encoding))
    assert read_prompts(str(tmp_path / "a.csv"), "prompt") == [{"prompt": prompt}]


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("Привет", "cp1251"), ("Что это?", "cp1251"), ("Πόσο κάνει", "cp1253"), ("二加二等于几", "gbk")],
)
def test_other_legacy_encodings_are_refused(tmp_path, prompt, encoding):
    (tmp_path / "a.csv").write_bytes(f"prompt\n{prompt}".encode(encoding))
    with pytest.raises(ConfigError, match=r"a\.csv, line 2: .*Save it as UTF-8"):
        read_prompts(str(tmp_path / "a.csv"), "prompt")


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
    rows = sorted(task.rows, key=lambda row: row["answer"])
    assert [task.reward(row, f"It is {n}.") for row, n in zip(rows, expected, strict=True)] == [1] * len(rows)
    assert task.reward(rows[0], "125") == 0


def test_reference_answers_stay_out_of_the_prompt(tmp_path, caplog):
    chat = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "2"}]
    task = task_for(tmp_path, "a.jsonl", json.dumps({"prompt": chat, "completion": "two"}))
    assert task.rows == [{"prompt": chat[:1], "answer": 2, "reference_completion": "two"}]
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


def test_gradient_checkpointing_brings_no_dropout(tmp_path):
    path = save_tiny(tmp_path, attention_dropout=0.5)
    learner = Learner(
        make_config({"model": path, "trainer.gradient_checkpointing": True}), torch.device("cpu")
    )
    assert learner.model.training and learner.model.is_gradient_checkpointing
    assert logprobs(learner.model, PROBES[0]).equal(logprobs(load(path), PROBES[0]))


def test_a_server_that_reports_other_log_probabilities_is_refused(http_engine):
    supervisor._check_logprobs(http_engine, temperature=1.0)
    with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
        supervisor._check_logprobs(http_engine, temperature=0.7)
