"""Real clients at their defaults, in a network namespace. ``make test-slow`` installs their environment."""

import json

import pytest
import scripted
from chat_parts import CALL, thinking
from helpers import ROOT, run_python

CLIENTS = ROOT / "test" / "clients"


@pytest.mark.slow
def test_each_client_gives_one_exact_row(tmp_path):
    outcomes = json.loads(
        run_python(CLIENTS / "offline.py", CLIENTS / "host.py", tmp_path).stdout.splitlines()[-1]
    )
    replies = [thinking("Hm.", f"Well.\n{CALL}"), thinking("So.", "It is 4711."), thinking("Ah.", "Bye.")]
    asked = ["Go.", "<tool_response>\n4711\n</tool_response>", "Thanks."]
    assert len(outcomes) == 17
    for name, outcome in outcomes.items():
        count = 2 if name == "verifiers" else 3
        # For its default model, the Agents SDK asks for no reasoning. The script reasons all the same.
        start = "<|im_start|>assistant\n" + ("<think>\n\n</think>\n\n" if "agents" in name else "")
        turns = [
            f"<|im_start|>user\n{text}<|im_end|>\n{start}{reply}"
            for text, reply in zip(asked, replies, strict=True)
        ]
        [(row, sampled)] = outcome["rows"]
        assert row.partition("<|im_end|>\n")[2] == "\n".join(turns[:count]), name
        assert sampled == "".join(replies[:count]), name
        if name == "verifiers":
            assert outcome["got"]["ok"] and "It is 4711." in json.dumps(outcome["got"])
        else:
            usage = (
                0 if name.endswith("on chat, streamed") else len(scripted.ids(row))
            )  # That one asks for none.
            assert outcome["got"] == ["Bye.", usage], name
