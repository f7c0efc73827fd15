"""The `chat` command's loop: a line in, a streamed reply out."""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from trainkit.api.chat import Chat
from trainkit.console import escape_controls, say
from trainkit.errors import Interrupted, UserError
from trainkit.readers.lines import read_lines
from trainkit.resources import keep_freed_blocks
from trainkit.storage import writing

_HELP = (
    "/clear forgets the conversation, and /exit or Ctrl-D ends it. End a line with \\ to go on in the next."
)


def converse(chat: Chat) -> None:
    is_typed = sys.stdin.isatty()
    keep_freed_blocks()
    if is_typed:
        say(_HELP)
    for text in _messages(_typed_lines() if is_typed else read_lines(sys.stdin.buffer, "standard input")):
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip() == "/clear":
            chat.messages.clear()
            continue
        try:
            for piece in chat.reply(text):
                _write(piece)
        except Interrupted as interruption:  # Ctrl-C ends only the reply.
            if not is_typed or interruption.signal_number != signal.SIGINT:
                raise
        except UserError as error:
            if not is_typed:
                raise
            say(f"error: {error}")
        _write("\n")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # It gives `input` line editing and a history.
    with suppress(EOFError):
        while True:
            yield input("> ")


def _messages(lines: Iterator[str]) -> Iterator[str]:
    text = ""
    for line in (each.rstrip("\r\n") for each in lines):
        if line.endswith("\\"):
            text += f"{line[:-1]}\n"
            continue
        if (text + line).strip():
            yield text + line
        text = ""
    if text.strip():
        yield text.removesuffix("\n")


def _write(text: str) -> None:
    with writing("standard output"):
        sys.stdout.buffer.write((escape_controls(text) if sys.stdout.isatty() else text).encode())
        sys.stdout.buffer.flush()
