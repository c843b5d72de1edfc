"""What users type: configuration, prompts and rewards."""

import pytest

from torchrl_vllm import ConfigError
from torchrl_vllm.cli import main
from torchrl_vllm.recipes.config import make_config, parse_arguments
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
    ],
)
def test_broken_prompt_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_prompts(str(tmp_path / name), "prompt")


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
