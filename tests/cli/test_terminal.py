"""Names and samples from users' files reach a terminal as text."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import write_lines
from trainkit.cli import rendering
from trainkit.console import escape_controls, escape_line

# It would retitle the window, clear the screen, overwrite its own line, and be read as rich's markup.
HOSTILE = "\x1b]0;title\x07\x9b2J\r[/bold][red]:smile:"
SHOWN = r"\x1b]0;title\x07\x9b2J\r[/bold][red]:smile:"
SAMPLE = "\x1b]0;title\x07\x9b2J[/bold][red]"


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment, chunks = os.environ | {"TERM": "xterm", "COLUMNS": "500"}, []
    command = [sys.executable, "-m", "trainkit", *arguments]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux's way to say that the other side has closed.
            while chunk := os.read(ours, 2**16):
                chunks.append(chunk)
    os.close(ours)
    return process.returncode, b"".join(chunks).decode()


def assert_is_text(shown):
    assert SHOWN in shown
    assert [each for each in ("\x1b]", "\x07", "\x9b") if each in shown] == []


@pytest.fixture
def hostile(project):
    """The arguments for a recipe whose corpus has a hostile name, file name and text."""
    for folder in ("sources", "targets"):
        write_lines(project.folder / folder / HOSTILE.replace("/", ""), ["", *[f"red {SAMPLE}"] * 20])
    corpus = {"path_src": "sources", "path_tgt": "targets", "valid_fraction": 0.1}
    return "-c", "recipe.yaml", "data=", f"data={json.dumps({HOSTILE: corpus})}"


@pytest.mark.parametrize("command", ["preview", pytest.param("check", marks=pytest.mark.slow)])
def test_a_result_stays_text(hostile, command):
    status, shown = on_a_terminal(command, *hostile)
    assert status == 0
    assert_is_text(shown)


def test_an_error_stays_text(project):
    status, shown = on_a_terminal("train", "-c", HOSTILE)
    assert status == 2
    assert_is_text(shown)


def test_progress_stays_text_under_the_live_display_and_in_the_log(project, hostile):
    keys = "training.train_steps=1", "inference={max_length: 2, beam_size: 1}", "log_file=log"
    status, shown = on_a_terminal("train", *hostile, *keys)
    assert status == 0 and f"Validation on {SHOWN}" in shown
    assert_is_text(shown)
    assert_is_text((project.folder / "log").read_text("utf-8"))


def test_a_pipe_gets_the_very_prediction_but_a_table_keeps_its_lines(capsys):
    rendering.show([HOSTILE])
    assert capsys.readouterr().out == f"{HOSTILE}\n"
    assert list(rendering.table({"a\nb": HOSTILE})) == [rf"a\nb  {SHOWN}"]


def test_other_text_is_left_as_it_is():
    text = "grün\tمی\u200cخواهم 👩\u200d🔬 C:\\x"
    assert escape_controls(f"{text}\n") == f"{text}\n" and escape_line(text) == text
    assert escape_controls(os.fsdecode(b"\x9b")) == r"\udc9b"
