"""Asks the hub as it wants to be asked: again after its own delay, and once for all ranks of a job."""

import itertools
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import filelock
import psutil

from trainkit.storage import write_text

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_BUSY = (429, 502, 503, 504)
_RETRIES = 4
_LONGEST_DELAY_SECONDS = 300
_FRESH_SECONDS = 60


def with_retries(request: Callable[[], Answer]) -> Answer:
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:  # The HTTP client, and so its errors, change with the library's version.
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is None or response.status_code not in _BUSY or attempt == _RETRIES:
                raise
            if (delay := _delay(response.headers, 2**attempt)) > _LONGEST_DELAY_SECONDS:
                raise
            logger.info("The hub is busy (status %d); asking again in %.0f s", response.status_code, delay)
            time.sleep(delay)
    raise AssertionError


def _delay(headers: Mapping[str, str], usual: float) -> float:
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    window = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return int(window[1]) if window else usual


def once_per_job(note: Path, request: Callable[[], Any]) -> Any:
    """The answer, which is JSON. One that another process has just got, since this one began, serves too."""
    with ExitStack() as stack:
        with suppress(OSError):  # A shared cache may be read-only.
            stack.enter_context(filelock.FileLock(note.with_name(f"{note.name}.lock")))
        with suppress(OSError, ValueError):
            asker, asked_at, answer = json.loads(note.read_bytes())
            if asker != os.getpid() and asked_at > max(
                psutil.Process().create_time(), time.time() - _FRESH_SECONDS
            ):
                return answer
        answer = request()
        with suppress(OSError):
            write_text(note, json.dumps([os.getpid(), time.time(), answer]))
        return answer
