import contextlib
import os
import pty
import re
import termios

from torchrl_vllm.recipes.progress import Progress, say


def test_a_terminal_gets_a_bar_with_the_time_left_and_other_lines_above_it():
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    with open(reader, "rb", 0) as screen, open(writer, "w") as terminal:
        with contextlib.redirect_stdout(terminal), Progress(2, 4) as progress:
            progress.show({"step": 3, "reward": 0.25, "completion_length": 7})
            say("a completion")
        print("the end", file=terminal, flush=True)
        shown = b""
        while b"the end" not in shown:
            shown += os.read(screen.fileno(), 9999)
    first, second = (line.split("\r")[-1] for line in shown.decode().split("\r\n")[:2])
    assert first == "a completion" and re.match(
        r"step 3/4 \|.+\| \d\d:\d\d left, reward 0.250  length 7", second
    )
